"""Our use of the CUDA libraries: compiling, launching, and pinning memory."""
