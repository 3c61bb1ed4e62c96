"""The parts of `CompileModel` and `CompileOptimizerStep`."""
