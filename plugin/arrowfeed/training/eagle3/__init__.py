"""The EAGLE-3 draft model, its loss and its export."""
