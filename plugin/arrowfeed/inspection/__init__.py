"""Prepared data made visible: what will be learned, and how two preparations differ."""
