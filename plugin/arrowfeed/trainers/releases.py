"""Where the supported releases of TRL and transformers prepare data differently, and what the installed ones do."""

import transformers
import trl
from packaging.version import Version

from arrowfeed.prepare.tokenizing import Rules


def _before(release: tuple[int, ...], installed: str) -> bool:
    """A development version counts as the release that it leads to."""
    return Version(installed).release < release


RULES = Rules(
    whole_prompt=_before((1, 14, 2), trl.__version__),
    masks_by_end_characters=_before((5, 24), transformers.__version__),
)
ENDS_ANY_TEXT_FIELD = not _before((1, 15), trl.__version__)
"""Earlier releases add the EOS to a column named "text", whatever `dataset_text_field` says."""

# TRL 1.17 and 1.20 differ in these two. The releases between them have not been examined.
KEEPS_EMPTY_TOOLS = _before((1, 18), trl.__version__)
SHUFFLES_KTO = not _before((1, 18), trl.__version__)
