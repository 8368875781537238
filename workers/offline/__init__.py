"""Scoring of data directories through the workers' state machines."""
