"""From the call of an embedding module to the shardings that answer it."""
