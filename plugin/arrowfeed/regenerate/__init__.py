"""A dataset's answers, written again by the model behind an OpenAI-compatible server."""
