"""The engine that every collection holds: it checks a call, runs the kernels, and commits a step."""
