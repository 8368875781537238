"""The worker roles that the supervisor starts."""
