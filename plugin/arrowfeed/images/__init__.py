"""Images: their sizes without decoding, what a processor makes of a size, and their pixels at training time."""
