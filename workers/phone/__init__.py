"""The phone worker's state machine: recognizer output in, evidence out."""
