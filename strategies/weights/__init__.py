"""Makes a sharded table's weight behave as a tensor of its full shape."""
