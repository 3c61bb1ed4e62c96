"""Decides from a stored graph whether requests may share a call."""
