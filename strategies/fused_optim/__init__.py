"""Records the tables' gradients in backward, and applies them at ``optimizer.step()``."""
