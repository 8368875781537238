"""Accuracy metrics, reports and experiments."""
