"""The settings of a preparation, from any config."""
