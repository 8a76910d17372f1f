"""The CUDA kernels. Internal; `tbe.cpu` has the same files and the same stages."""
