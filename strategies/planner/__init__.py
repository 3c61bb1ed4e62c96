"""Decides where each table goes and which kernel serves it, and puts it there."""
