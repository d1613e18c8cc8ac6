"""Readers of users' files, splits, and datasets generated from a typed vocabulary."""
