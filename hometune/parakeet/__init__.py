"""The 13 command: names and dictation for Parakeet."""
