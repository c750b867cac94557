"""A layer's running sums for the Laplacian correction, between one step and the next."""

import warnings
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .tracing import is_in_backward

# Compiled code can hand an operator tensors alone, so it names a tally by its id.
_TALLIES: "weakref.WeakValueDictionary[int, Tally]" = weakref.WeakValueDictionary()


class Tally:
    """Holds the leaf whose gradient is the sums of `response.sums`. Its size never grows.

    It is neither a parameter nor a buffer, so optimisers, `state_dict` and DDP do not see it.

    An adjoint solver calls the layer during `backward`, and asks autograd for the parameters'
    gradients alone. The sums of such a call cannot reach the leaf, and are added by hand.

    Attributes:
        leaf: The extra input of the wave response.
        pending: Corrections that wait for their parameter's optimiser, by parameter name.
    """

    def __init__(self, watched: Tensor) -> None:
        """`watched` is a corrected parameter. If it moves while sums wait, nobody applied them."""
        dtype = torch.promote_types(watched.dtype, torch.float32)
        with torch.inference_mode(False):
            self.leaf = torch.zeros(4, len(watched), dtype=dtype, device=watched.device)
            self._key = torch.tensor(id(self), device="cpu")
        _TALLIES[id(self)] = self
        self.leaf.requires_grad_()
        self.pending: dict[str, Tensor] = {}
        self._watched, self._warned = watched, False
        self._before: Tensor | None = None
        # The pass at which the parameter is noted. Once sums have been applied it is the second,
        # so that a loop which applies them after every pass pays nothing.
        self._passes, self._noted_at = 0, 1
        # Held weakly, since the collector cannot see a cycle that runs through a tensor's hook.
        self.leaf.register_post_accumulate_grad_hook(partial(_check, weakref.ref(self)))

    def tap(self, response: Tensor, sums: Tensor) -> Tensor:
        """The response, such that a backward pass through it adds the sums."""
        return _Tap.apply(response, self.leaf, sums, self._key)

    def add(self, sums: Tensor, _: Tensor | None = None) -> None:
        """Add sums by hand. It can serve as the hook of a tensor."""
        self.leaf.grad = sums if self.leaf.grad is None else self.leaf.grad + sums
        self.check()

    def take(self) -> Tensor:
        """The sums so far, which then start anew."""
        sums, self.leaf.grad = self.leaf.grad, None
        self._passes, self._noted_at = 0, 2
        return torch.zeros_like(self.leaf) if sums is None else sums

    def clear(self) -> None:
        self.leaf.grad, self._passes, self.pending = None, 0, {}

    def check(self) -> None:
        """Note one more backward pass, and warn if the optimiser has stepped since the first."""
        self._passes += 1
        if self._passes < self._noted_at:
            return
        if self._passes == self._noted_at:
            self._before = self._watched.detach().clone()
        # Comparing waits for the device, so it is done only at every power of two.
        elif not self._warned and self._passes.bit_count() == 1 and self._before is not None:
            self._warned = not torch.equal(self._before, self._watched)
            if self._warned:
                warnings.warn(
                    "A WFB layer has a laplacian_weight, but the optimiser stepped without its "
                    "correction. Call apply_laplacian(model) between backward and step, or pass "
                    "LaplacianCorrection() to the Trainer.",
                    stacklevel=1,
                )


def _check(reference: "weakref.ref[Tally]", _: Tensor) -> None:
    if (tally := reference()) is not None:
        tally.check()


class _Tap(torch.autograd.Function):
    """Passes the response on. Its two operators run as they are, also in compiled code."""

    @staticmethod
    def forward(ctx: Any, response: Tensor, leaf: Tensor, sums: Tensor, key: Tensor) -> Tensor:
        address = _address(key)
        ctx.save_for_backward(sums, address)
        # A factor of 1, without which a compiler would ask for the address in the backward pass.
        return response * (address >= 0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return upstream, _deliver(*ctx.saved_tensors, upstream.detach()), None, None


@torch.library.custom_op("torchdyn_torus::address", mutates_args=())
def _address(key: Tensor) -> Tensor:
    """The key of a tally that this call's sums must be added to by hand, or else 0."""
    return key * is_in_backward()


@torch.library.custom_op("torchdyn_torus::deliver", mutates_args=())
def _deliver(sums: Tensor, address: Tensor, upstream: Tensor) -> Tensor:
    """The leaf's gradient. It takes `upstream` so that no compiler moves it to the forward pass."""
    if (tally := _TALLIES.get(int(address))) is None:
        return sums.clone()
    tally.add(sums.clone())
    return torch.zeros_like(sums)


_address.register_fake(lambda key: torch.empty_like(key))
_deliver.register_fake(lambda sums, address, upstream: torch.empty_like(sums))
