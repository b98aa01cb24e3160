"""TRL's settings as stages, checked against TRL's own preparation."""
