"""This is a regular package, so that a `tests` which some library has installed cannot take its place."""
