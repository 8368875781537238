"""Diagnostics for a deployment and for the exchanges that its bridges consume."""
