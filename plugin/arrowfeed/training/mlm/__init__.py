"""Masks, datasets and isolated packing for encoders."""
