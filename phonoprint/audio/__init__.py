"""The audio front end: sources, voice activity detection and decoding."""
