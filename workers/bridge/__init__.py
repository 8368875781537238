"""Translation of an existing exchange's messages into session messages."""
