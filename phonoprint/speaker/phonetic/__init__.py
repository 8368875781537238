"""Speaker evidence from phone streams."""
