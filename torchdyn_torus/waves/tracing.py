"""Which of torch's tools and settings a layer runs under. The fast paths serve eager code alone.

Three of these questions have no public answer in torch 2.8. tests/test_wave_tracing.py asks each in
every setting, so that a torch which changes one fails there.
"""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.utils.module_tracker import ModuleTracker

_TRACKER = ModuleTracker()


def is_transformed(*inputs: Tensor) -> bool:
    """Whether `torch.func` is at work, or forward-mode autograd on one of the inputs.

    Both need ordinary operations.
    """
    if torch._C._are_functorch_transforms_active():
        return True
    return any(unpack_dual(value).tangent is not None for value in inputs)


def is_exporting() -> bool:
    """As `torch.compiler.is_exporting`, which in torch 2.8 is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def is_traced(*inputs: Tensor) -> bool:
    """Whether a transform or a compiler is at work."""
    return torch.compiler.is_compiling() or is_transformed(*inputs)


def is_readable(values: Tensor) -> bool:
    """Whether a branch may depend on the values."""
    return not (is_traced() or values.is_meta)


def may_round_products() -> bool:
    """Whether a float32 matrix product may round its inputs to three digits, as TF32 does.

    A compiled or exported graph may be run under any setting.
    """
    if torch.compiler.is_compiling():
        return True
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:
        # torch has no single answer once a backend has been given its own `fp32_precision`.
        return True


def is_batched(upstream: Tensor) -> bool:
    """Whether a backward pass carries many gradients at once, as with `is_grads_batched`."""
    return torch._C._functorch.is_legacy_batchedtensor(upstream)


def is_in_backward() -> bool:
    """Whether a backward pass made this call, as that of an adjoint solver does."""
    return _TRACKER.is_bw
