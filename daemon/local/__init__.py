"""A private broker and service as child processes, for the demo and tests."""
