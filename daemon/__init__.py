"""All I/O of the service: broker, store, supervisor, metrics and command line."""
