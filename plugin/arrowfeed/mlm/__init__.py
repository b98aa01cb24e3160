"""Masked language modelling: datasets, masking and isolation of packed documents."""
