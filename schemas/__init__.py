"""The wire protocol: message types, validation, limits and routing."""
