"""Files, URLs and Datasets as Arrow batches."""
