"""Sparse optimizers that run fused with the backward pass, on the CPU and on CUDA."""

from optim._adagrad import Adagrad, RowwiseAdagrad
from optim._adam import Adam, PartialRowwiseAdam
from optim._ftrl import FTRL
from optim._lamb import LAMB, PartialRowwiseLAMB
from optim._lars import LARS
from optim._optimizer import Optimizer
from optim._rmsprop import RMSProp
from optim._sgd import SGD
from optim._sparse_gradient import SparseGradient
from optim._state import PER_ELEMENT, PER_ROW

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "PER_ELEMENT",
    "PER_ROW",
    "SGD",
    "Adagrad",
    "Adam",
    "Optimizer",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RMSProp",
    "RowwiseAdagrad",
    "SparseGradient",
]
