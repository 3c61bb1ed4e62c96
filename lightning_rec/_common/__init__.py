"""Helpers that several folders share. Nothing here imports Lightning or TorchRec."""
