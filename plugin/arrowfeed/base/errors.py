"""The error for bad input."""


class DataError(ValueError):
    """Bad input. The message names where it is, what is wrong and how to fix it."""
