"""Recognizer output in memory, and the writers of data directories."""
