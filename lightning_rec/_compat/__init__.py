"""What depends on the releases of the libraries underneath, by library."""
