"""Checkpoints in the form that TorchRec saves and loads, and the state of its keyed optimizers."""
