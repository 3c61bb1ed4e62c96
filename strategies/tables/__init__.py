"""A model's embedding tables, their shards, and the ids that index them."""
