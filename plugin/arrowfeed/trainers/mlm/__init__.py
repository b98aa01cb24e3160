"""The trainer for masked language modelling."""
