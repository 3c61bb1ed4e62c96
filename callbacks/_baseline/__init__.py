"""The parts of `BaselineComparison`."""
