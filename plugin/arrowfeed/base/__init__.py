"""Small types that every layer shares."""
