"""Tool lists as the objects that a template is given, each parsed once."""

import pyarrow as pa

from arrowfeed.chat.template import Tools
from arrowfeed.core import exact_json
from arrowfeed.schema.values import TEXT


class ToolLists:
    """It keeps one batch's lists, since the next batch mostly has the same, and the sides of a pair always do."""

    def __init__(self) -> None:
        self._latest: dict[str | None, Tools] = {}

    def parsed(self, texts: list[str | None]) -> list[Tools]:
        latest = self._latest  # Another thread may replace it.
        new = [text for text in texts if text not in latest]
        known = latest | dict(zip(new, exact_json.loads_all(pa.array(new, TEXT)), strict=True))
        self._latest = own = {text: known[text] for text in texts}
        return [own[text] for text in texts]
