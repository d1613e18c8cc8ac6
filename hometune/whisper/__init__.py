"""The 12c command: names and recordings for Whisper."""
