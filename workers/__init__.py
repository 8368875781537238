"""Per-session state machines: messages in, messages out, with no I/O and no clock."""
