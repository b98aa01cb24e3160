"""Stages, their keys, the store, the executor and the report."""
