"""The settings of torch that the package computes under, whatever the user's are."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn

# The user's default device, while `on_the_cpu` has put the CPU in its place.
_users_device: ContextVar[torch.device | None] = ContextVar("users_device", default=None)


@contextmanager
def full_precision() -> Iterator[None]:
    """Without autocast on the CPU, without TF32 anywhere, and with new tensors on the CPU."""
    with torch.autocast("cpu", enabled=False), _ieee_products(), on_the_cpu():
        yield


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """With new tensors on the CPU."""
    with ExitStack() as stack:
        if (device := torch.get_default_device()).type != "cpu":
            stack.callback(_users_device.reset, _users_device.set(device))
            stack.enter_context(torch.device("cpu"))
        yield


def on_the_users_device() -> AbstractContextManager[Any]:
    """With new tensors where the user's own code expects them."""
    return _users_device.get() or nullcontext()


def forked_rng(devices: Iterable[torch.device]) -> AbstractContextManager[Any]:
    """After which torch's random state is as it was, on the CPU and on these devices."""
    others = list({device for device in devices if device.type != "cpu"})
    return torch.random.fork_rng(others, device_type=others[0].type if others else "cuda")


def uncompiled() -> AbstractContextManager[Any]:
    """With compiled code run eagerly. It cannot be differentiated twice, and recompiles often."""
    # Without this import nothing is compiled, and making it would take a second.
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


class Float64Module(nn.Module):
    """A module that stays on the CPU when it is sent to a device with no float64, such as MPS."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        try:
            fn(next(self.parameters()).new_zeros(1))
        except TypeError:
            return self
        return super()._apply(fn, recurse)


@contextmanager
def _ieee_products() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, mkldnn, newer = backends.cudnn, backends.mkldnn, hasattr(backends, "fp32_precision")
    with ExitStack() as stack:

        def switch(owner: Any, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # torch raises where its older switch and the newer settings of 2.9 disagree. So a user of
        # the older one has that turned too, and it cannot be read for a user of the newer ones.
        with suppress(RuntimeError):
            if (older := torch.get_float32_matmul_precision()) != "highest":
                if newer:
                    switch(mkldnn.matmul, "fp32_precision", "ieee")
                stack.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        if newer:
            # From the widest setting down, so that one which only inherits is never written to.
            kinds = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv
            for kind in (backends, cudnn, *kinds):
                if kind.fp32_precision != "ieee":
                    switch(kind, "fp32_precision", "ieee")
        else:
            switch(cudnn, "allow_tf32", False)
        yield
