"""Collections as PyTorch modules, so that the dense half of a model can use autograd."""

try:
    import torch as _torch  # noqa: F401
except ImportError as error:
    raise ImportError(f"tbe.torch needs PyTorch: pip install torch ({error})") from error

from tbe.torch._gradients import clip_grad_norm_
from tbe.torch._modules import EmbeddingBagModule, EmbeddingModule, dense_parameters
from tbe.torch._optimizer import TableOptimizer
from tbe.torch._segments import segment_dot, segment_repeat, segment_softmax, segment_sum

__all__ = [
    "EmbeddingBagModule",
    "EmbeddingModule",
    "TableOptimizer",
    "clip_grad_norm_",
    "dense_parameters",
    "segment_dot",
    "segment_repeat",
    "segment_softmax",
    "segment_sum",
]
