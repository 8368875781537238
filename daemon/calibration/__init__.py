"""Keeps the false-accept rate on a deployment's own input: checks, adaptation and live samples."""
