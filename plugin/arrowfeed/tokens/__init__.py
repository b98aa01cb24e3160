"""Text to flat token ids: the engines and their guards."""
