"""The formats of what a run keeps on disk, and writing them safely."""
