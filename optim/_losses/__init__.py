"""From a loss that is written for one sample to a kernel that gives a batch's losses and gradient.

`tracing` records the loss as a graph, `derivatives` adds the gradient to it, and `kernel` runs it.
"""
