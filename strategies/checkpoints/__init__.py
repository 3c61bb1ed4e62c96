"""Checkpoints that load under any plan and cannot tear. docs/checkpoints.md gives the format."""
