"""The fusion worker's state machine: evidence in, results out."""
