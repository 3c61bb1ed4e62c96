"""Checkpoints that load under any plan, and that a failed save cannot tear. docs/checkpoints.md gives the format."""
