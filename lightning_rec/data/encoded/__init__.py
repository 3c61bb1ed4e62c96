"""Rows that were encoded once and are kept on disk: their layout, their cache, and what they say of a model."""
