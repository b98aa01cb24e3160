"""The fast path: a template runs once for each shape of conversation."""
