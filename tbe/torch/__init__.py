"""Collections as PyTorch modules, so that the dense half of a model can use autograd.

It needs PyTorch 2.3 or later. In signatures, `Batch` is a `KeyedJaggedTensor`, ours or TorchRec's, or a dict
of ids by feature, and `Offsets` is a tensor, an array or a list.
"""

try:
    import torch as _torch
except ImportError as error:
    raise ImportError(f"tbe.torch needs PyTorch 2.3 or later: pip install torch ({error})") from error

# Earlier versions cannot exchange arrays with NumPy 2.
if tuple(map(int, _torch.__version__.split(".")[:2])) < (2, 3):
    raise ImportError(
        f"tbe.torch needs PyTorch 2.3 or later, but {_torch.__version__} is installed: "
        "pip install --upgrade torch"
    )

from tbe.torch._gradients import clip_grad_norm_
from tbe.torch._modules import EmbeddingBagModule, EmbeddingModule, dense_parameters
from tbe.torch._optimizer import TableOptimizer
from tbe.torch._segments import (
    dense_to_jagged,
    jagged_to_padded_dense,
    segment_attention,
    segment_dot,
    segment_repeat,
    segment_softmax,
    segment_sum,
)
from tbe.torch._torchrec import TorchRecModule as TorchRecModule  # Pickles find the class here.
from tbe.torch._torchrec import from_torchrec

__all__ = [
    "EmbeddingBagModule",
    "EmbeddingModule",
    "TableOptimizer",
    "clip_grad_norm_",
    "dense_parameters",
    "dense_to_jagged",
    "from_torchrec",
    "jagged_to_padded_dense",
    "segment_attention",
    "segment_dot",
    "segment_repeat",
    "segment_softmax",
    "segment_sum",
]
