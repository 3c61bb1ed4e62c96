"""The table-batched embedding op (TBE): one forward call for many tables, and one fused update."""
