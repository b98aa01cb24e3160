"""Tokenizer training: texts -> words (corpus) -> nested groups (layout) -> merges (engine) -> a saved tokenizer."""
