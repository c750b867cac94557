"""Which of torch's tools is running a layer. The fast paths serve eager code alone."""

import torch
from torch import Tensor


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work. They need ordinary operations."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active()


def is_exporting() -> bool:
    """As `torch.compiler.is_exporting`, which in torch 2.8 is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def is_traced() -> bool:
    """Whether a transform or a compiler is at work. Then no branch may depend on values."""
    return torch.compiler.is_compiling() or is_transformed()


def is_batched(upstream: Tensor) -> bool:
    """Whether a backward pass carries many gradients at once."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(upstream) or functorch.is_batchedtensor(upstream)
