"""Finds the files that a path names, and streams their cells as text."""
