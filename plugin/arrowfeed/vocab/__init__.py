"""Tokenizer training: texts -> words (corpus) -> nested groups (layout) -> merges (engine) -> a saved tokenizer."""

from importlib.util import find_spec

if _missing := [name for name in ("numba", "regex") if find_spec(name) is None]:
    raise ImportError(f"Training a tokenizer needs {' and '.join(_missing)}. Run: pip install 'arrowfeed[vocab]'")
