"""Where the supported releases of TRL and transformers prepare data differently, and what the installed ones do."""

from importlib.metadata import version

from packaging.version import Version

from arrowfeed.tasks.tokenizing import Rules


def _before(release: tuple[int, ...], package: str) -> bool:
    """A development version counts as the release that it leads to."""
    return Version(version(package)).release < release


RULES = Rules(
    whole_prompt=_before((1, 14, 2), "trl"),
    masks_by_end_characters=_before((5, 24), "transformers"),
)
ENDS_ANY_TEXT_FIELD = not _before((1, 15), "trl")
"""Earlier releases add the EOS to a column named "text", whatever `dataset_text_field` says."""

# TRL 1.17 and 1.20 differ in these two. The releases between them have not been examined.
KEEPS_EMPTY_TOOLS = _before((1, 18), "trl")
SHUFFLES_KTO = not _before((1, 18), "trl")
