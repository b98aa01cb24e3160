"""Columns to canonical examples."""
