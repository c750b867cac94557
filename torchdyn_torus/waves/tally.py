"""A layer's running sums for the Laplacian correction, between one step and the next."""

import warnings
import weakref
from functools import partial

import torch
from torch import Tensor


class Tally:
    """Holds the leaf whose gradient is the sums of `response.sums`. Its size never grows.

    It is neither a parameter nor a buffer, so optimisers, `state_dict` and DDP do not see it.

    Attributes:
        leaf: The extra input of the wave response.
        pending: Corrections that wait for their parameter's optimiser, by parameter name.
    """

    def __init__(self, watched: Tensor) -> None:
        """`watched` is a corrected parameter. If it moves while sums wait, nobody applied them."""
        dtype = torch.promote_types(watched.dtype, torch.float32)
        with torch.inference_mode(False):
            self.leaf = torch.zeros(4, len(watched), dtype=dtype, device=watched.device)
        self.leaf.requires_grad_()
        self.pending: dict[str, Tensor] = {}
        self._watched, self._warned = watched, False
        self._before: Tensor | None = None
        # The pass at which the parameter is noted. Once sums have been applied it is the second,
        # so that a loop which applies them after every pass pays nothing.
        self._passes, self._noted_at = 0, 1
        # Held weakly, since the collector cannot see a cycle that runs through a tensor's hook.
        self.leaf.register_post_accumulate_grad_hook(partial(_check, weakref.ref(self)))

    def add(self, sums: Tensor, _: Tensor) -> None:
        """Add sums by hand, as the hook of a tensor that a backward pass goes through."""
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
