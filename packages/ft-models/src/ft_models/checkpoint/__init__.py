"""A model's files: finding and downloading them, and reading and writing weights as a stream."""
