"""Running compiled kernels: memory, threads, GPUs and the simulator."""
