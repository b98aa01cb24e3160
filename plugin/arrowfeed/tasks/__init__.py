"""The stages of each kind of training data."""
