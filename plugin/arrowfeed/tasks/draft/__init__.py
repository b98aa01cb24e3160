"""Conversations to the rows of a draft model, as SpecForge makes them."""
