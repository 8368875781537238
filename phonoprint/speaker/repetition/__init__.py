"""Detection of repeated audio: replays, clips that many calls share, and duplicated calls."""
