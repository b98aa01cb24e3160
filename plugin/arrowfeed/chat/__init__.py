"""Conversations to text, with the byte spans that are trained."""
