"""Worker processes: supervision, partition assignment and checkpoints."""
