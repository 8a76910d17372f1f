"""From Python functions to machine code, for the CPU and for CUDA."""
