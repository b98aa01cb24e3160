"""Where arrowfeed keeps its files."""

import os
from pathlib import Path


def cache_root(override: str | os.PathLike[str] | None = None) -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(override or os.environ.get("ARROWFEED_CACHE") or Path(HF_HOME, "arrowfeed")).expanduser().absolute()
