"""What all kernels share. Internal: nothing in this package is public API."""
