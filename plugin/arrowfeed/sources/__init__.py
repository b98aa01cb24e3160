"""Files, streams and Datasets to Arrow batches in one of a few canonical shapes."""
