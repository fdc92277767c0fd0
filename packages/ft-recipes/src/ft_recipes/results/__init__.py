"""What is done with a finished run: its report, generation, evaluation and export."""
