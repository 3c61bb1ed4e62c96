"""Turns a trained model into an export."""
