"""Texts to unmasked rows for masked language modelling."""
