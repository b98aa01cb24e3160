"""The rows that a preparation has chosen, written untokenized for other tools."""
