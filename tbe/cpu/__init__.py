"""The CPU kernels. Internal; `tbe.cuda` has the same stages, in files of the same names."""
