"""Flat buffers, row notes, errors and Arrow helpers."""
