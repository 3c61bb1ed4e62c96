"""Serves an export. It imports no Lightning and nothing of the exporter."""
