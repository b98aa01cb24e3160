"""Keys, atomic commits, and sharing work between processes."""
