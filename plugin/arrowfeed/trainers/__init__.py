"""Thin adapters: the only place that knows the private methods of TRL and transformers."""
