"""The 12b command: a streaming keyword detector."""
