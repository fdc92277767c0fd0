"""Answering every row of a file: `ft predict`."""
