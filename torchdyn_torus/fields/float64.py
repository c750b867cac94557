"""A field in float64 on the CPU, for Newton's method and for refinement."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .adapter import Field, linearised
from .stepping import Stepping


class Precise:
    """A field that takes and gives float64 on the CPU, and its solver's steps."""

    def __init__(self, field: Field, stepping: Stepping | None) -> None:
        self.field, self.stepping = field, stepping

    def __call__(self, x: Tensor) -> Tensor:
        return self.field(self.field.native(x)).detach().cpu().double()

    def advance(self, x: Tensor, stepping: Stepping) -> Tensor:
        return self.field.advance(self.field.native(x), stepping).detach().cpu().double()

    def jacobian(self, x: Tensor, stepping: Stepping | None = None) -> Tensor:
        """That of the field, or of one of its steps."""
        function = partial(self.field.advance, stepping=stepping) if stepping else self.field
        parts = self.field.native(x).split(2**13)
        return torch.cat([linearised(function, part)[1] for part in parts]).cpu().double()


@contextmanager
def precise(
    field: Field, examples: Tensor, stepping: Stepping | None = None, *, trainable: bool = False
) -> Iterator[Precise]:
    """The field on float64 copies of its tensors, once it is checked at these states.

    A field that uses tensors which are not its own runs as it is, since those cannot be copied.
    With `trainable`, the copies of its weights require gradients.
    """
    with field.borrowed(), ExitStack() as copies:
        _swap_in_copies(field, copies, trainable)
        copy = Field(field.function, field.forcing, field.state_shape)
        try:
            copy.check(examples)
        except ValueError as error:
            if error.__cause__ is None:
                raise
            copies.close()
            copy = Field(field.function, field.forcing, field.state_shape)
            if next(copy.module.parameters(), None) is None:
                copy.dtype = torch.float32
            copy.check(examples)
        yield Precise(copy, stepping)


def _swap_in_copies(field: Field, undo: ExitStack, trainable: bool) -> None:
    made: dict[int, Tensor] = {}  # Tied weights stay tied.
    for module in field.module.modules():
        stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, vars(module))
        for store in stores:
            originals = {name: value for name, value in store.items() if isinstance(value, Tensor)}
            undo.callback(store.update, originals)
            for name, value in originals.items():
                copy = _in_float64(value).requires_grad_(trainable and value.requires_grad)
                store[name] = made.setdefault(id(value), copy)


def _in_float64(value: Tensor) -> Tensor:
    value = value.detach().to("cpu", copy=True)
    if value.is_complex():
        return value.to(torch.cdouble)
    return value.double() if value.is_floating_point() else value
