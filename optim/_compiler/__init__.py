"""From a function that is written for one row to a piece of a kernel.

`tracing` runs the function on the stand-ins of `symbols`, which gives a graph. `evaluation` emits the
graph's arithmetic, and `fusion` adds the loads and stores that make it an optimizer's step.
"""
