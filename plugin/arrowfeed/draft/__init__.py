"""Draft models for speculative decoding: SpecForge's data, and the EAGLE-3 model, loss, export and decoding."""
