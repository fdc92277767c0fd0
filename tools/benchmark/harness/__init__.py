"""What every benchmark uses: starting runs, taking turns, making models and rows, and reporting."""
