"""Speaker verification and word confidence from recognizer output."""
