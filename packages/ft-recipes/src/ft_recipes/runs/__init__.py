"""The `Trainer`, and a whole run on it: its folder, checkpoints, resuming and logs."""
