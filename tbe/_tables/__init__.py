"""What a table is, where its rows lie, and how kernels are told."""
