"""Sparse optimizers that run fused with the backward pass, on the CPU and on CUDA."""

from optim._compiler.state import PER_ELEMENT, PER_ROW, State, StateKind
from optim._explain import Explanation, explain
from optim._optimizer import Optimizer
from optim._rules.adagrad import Adagrad, RowwiseAdagrad
from optim._rules.adam import Adam, PartialRowwiseAdam
from optim._rules.ftrl import FTRL
from optim._rules.lamb import LAMB, PartialRowwiseLAMB
from optim._rules.lars import LARS
from optim._rules.rmsprop import RMSProp
from optim._rules.sgd import SGD
from optim._sparse_gradient import SparseGradient

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "PER_ELEMENT",
    "PER_ROW",
    "SGD",
    "Adagrad",
    "Adam",
    "Explanation",
    "Optimizer",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RMSProp",
    "RowwiseAdagrad",
    "SparseGradient",
    "State",
    "StateKind",
    "explain",
]
