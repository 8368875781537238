"""Operator tools that the command line runs against a deployment."""
