"""Several sources as one dataset: shares, deduplication, decontamination and held-out rows."""
