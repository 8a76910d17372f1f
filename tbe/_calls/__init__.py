"""The parts of a call around its kernels: checks of the arguments before, and of the bounds after."""
