"""Labels, truncation and packing, as pure functions on buffers."""
