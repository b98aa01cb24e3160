"""Which columns hold the examples."""
