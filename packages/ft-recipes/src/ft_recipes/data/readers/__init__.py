"""One reader for each kind of file. Each yields Records."""
