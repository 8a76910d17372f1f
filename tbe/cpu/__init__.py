"""The CPU kernels. Internal; `tbe.cuda` has the same files and the same stages."""
