"""Embedding modules that take raw 64-bit ids. They are ordinary modules, and ``rec_sharded`` shards them."""

from lightning_rec.nn.dynamic import DynamicEmbedding, DynamicEmbeddingBag

__all__ = ["DynamicEmbedding", "DynamicEmbeddingBag"]
