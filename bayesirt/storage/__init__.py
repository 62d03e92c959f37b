"""Saved fits: the writer of the current format, and a reader for each format."""
