"""The kernels that can serve a table, and the choice among them."""
