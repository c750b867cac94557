"""The one adapter from any vector field to a function of the state.

A field is a torchdyn `NeuralODE`, a module or a function, of `x` or of `(t, x)`, on states shaped
(batch, state). It is recognised by its attributes, so nothing here imports torchdyn.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .forcing import CLOCK, clock_field, clock_flow, split_clock
from .stepping import Stepping, advance

# What is put back on a field's modules after use: the mode, and torchdyn's counter and solver time.
_SCRATCH = ("training", "nfe", "t")
# What is switched off meanwhile: a wave layer's counting of evaluations towards its Laplacian
# correction, and the column that torchdyn adds to the state for an `integral_loss`.
_SWITCHES = ("tallying", "sensitivity")


def is_neural_ode(candidate: object) -> bool:
    return isinstance(getattr(candidate, "vf", None), nn.Module) and hasattr(candidate, "solver")


class Field:
    """A vector field as a function of the state, with its trainable weights.

    Under `forcing`, the frequency with which the field depends on time, the state ends in a clock.
    """

    def __init__(self, field: Any, forcing: float | None = None) -> None:
        self.forcing = forcing
        self.function: Callable[..., Tensor] = field.vf if is_neural_ode(field) else field
        self.module = self.function if isinstance(self.function, nn.Module) else nn.Module()
        self.weights = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        example = next(self.module.parameters(), torch.zeros((), dtype=torch.float64))
        self.dtype, self.device = example.dtype, example.device
        self._zero = example.new_zeros(())
        signature = inspect.signature(getattr(self.function, "forward", self.function))
        positional = [p for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
        required = sum(parameter.default is parameter.empty for parameter in positional)
        names = [parameter.name for parameter in positional]
        self._time_at = names.index("t") if "t" in names else 0 if required > 1 else None
        # Whether the function is known to take a column of times, one for each state.
        self.broadcasts_time = False

    def __call__(self, x: Tensor) -> Tensor:
        return self._evaluate(self.function, x)

    def with_weights(self, weights: dict[str, Tensor], x: Tensor) -> Tensor:
        """The field with some weights replaced, for `torch.func`."""
        return self._evaluate(lambda *all: torch.func.functional_call(self.module, weights, all), x)

    def advance(self, x: Tensor, stepping: Stepping) -> Tensor:
        """The states one solver step later."""
        size = stepping.size
        if self.forcing is None:
            return advance(lambda _, y: self(y), x, size, stepping.solver)
        state, t = split_clock(x, self.forcing)
        stage = partial(self._at_own_times, self.function)
        state = advance(lambda share, y: stage(t + share * size, y), state, size, stepping.solver)
        return torch.cat([state, clock_flow(x[:, -CLOCK:], self.forcing, size)], 1)

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name])

    @contextmanager
    def borrowed(self, *, grad: bool = False) -> Iterator[None]:
        """Run the field in evaluation mode and full precision, and leave no trace on it."""
        modules = list(self.module.modules())
        traces = [
            {name: vars(module)[name] for name in _SCRATCH + _SWITCHES if name in vars(module)}
            for module in modules
        ]
        devices = [] if self.device.type == "cpu" else [self.device]
        try:
            self.module.eval()
            for module, trace in zip(modules, traces, strict=True):
                switches = (name for name in _SWITCHES if isinstance(trace.get(name), bool | str))
                vars(module).update(dict.fromkeys(switches, False))
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(grad),
                torch.autocast(self.device.type, enabled=False),
                torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"),
            ):
                yield
        finally:
            for module, trace in zip(modules, traces, strict=True):
                vars(module).update(trace)

    @contextmanager
    def precise(self, examples: Tensor, stepping: Stepping | None = None) -> Iterator["Precise"]:
        """The field on float64 CPU copies of its tensors, once it is checked at these states."""
        stores: list[dict[str, Any]] = [
            store
            for module in self.module.modules()
            for store in (module._parameters, module._buffers, vars(module))
        ]
        originals = [{k: v for k, v in store.items() if isinstance(v, Tensor)} for store in stores]
        with self.borrowed():
            try:
                for store, tensors in zip(stores, originals, strict=True):
                    store.update({name: _precise_copy(value) for name, value in tensors.items()})
                copy = Field(self.function, self.forcing)
                try:
                    copy.check(examples)
                except ValueError as error:
                    if error.__cause__ is None or self.module is self.function:
                        raise
                    # A function may close over float32 tensors, which cannot be copied.
                    copy.dtype = torch.float32
                    copy.check(examples)
                yield Precise(copy, stepping)
            finally:
                for store, tensors in zip(stores, originals, strict=True):
                    store.update(tensors)

    def check(self, states: Tensor) -> None:
        """Raise unless the field maps each of these states to a velocity that it alone decides."""
        states = states.to(self.device, self.dtype)
        x = states if self.forcing is None else states[:, :-CLOCK]
        remedy = (
            f"The field must map (batch, {x.shape[1]}) to (batch, {x.shape[1]}), in the "
            "coordinates of the data. Pass the states that the solver sees, after any scaling or "
            "augmentation, or pass your encoder as encode=."
        )
        if any(hasattr(module, "_control") for module in self.module.modules()):
            raise ValueError(
                "With DataControl each first state has a field of its own, and no one torus can "
                "be invariant under all of them. Remove DataControl."
            )
        try:
            values = self._at(0, x)
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"The field fails on the torus's states: {error}. {remedy}") from error
        if values.shape != x.shape:
            raise ValueError(f"The field returns shape {tuple(values.shape)}. {remedy}")
        # Loose enough for a matrix product that rounds differently on another row.
        slack = 1e-3 * float(values.nan_to_num(0, 0, 0).abs().max())
        if ((self._at(0, x.flip(0)).flip(0) - values).abs() > slack).any():
            raise ValueError(
                "The field's value at a state is random, or depends on the rest of the batch. "
                "Only a function of the state alone has an invariant torus."
            )
        if self.forcing is not None:
            self._check_forced(x, math.tau / self.forcing, slack)
        elif any(((self._at(t, x) - values).abs() > slack / 100).any() for t in (0.37, 11.3)):
            raise ValueError(
                "The field depends on time. If it is periodic in t, pass its frequency as "
                "forcing=. Otherwise remove DepthCat, Galerkin layers or other uses of t."
            )

    def _check_forced(self, x: Tensor, period: float, slack: float) -> None:
        times = period * torch.linspace(0.05, 0.9, len(x)).to(x)
        first, later = (
            torch.cat([self._at(t + shift, state[None]) for t, state in zip(times, x, strict=True)])
            for shift in (0, period)
        )
        if ((later - first).abs() > slack).any():
            raise ValueError(
                f"The field does not repeat after the forcing's period of {period:.6g}. Let it see "
                "t only through the sine and cosine of that frequency and its multiples."
            )
        for self.broadcasts_time in (True, False):
            with suppress(RuntimeError, IndexError, TypeError, ValueError):
                together = self._at_own_times(self.function, times, x).detach()
                if together.shape == x.shape and not ((together - first).abs() > slack).any():
                    return
        raise ValueError(
            "The forced field cannot be evaluated at a batch of times. Compute its forcing with "
            "torch's functions of t, and not with math, NumPy or float(t)."
        )

    def _evaluate(self, function: Callable[..., Tensor], x: Tensor) -> Tensor:
        if self.forcing is None:
            return function(*self._arguments(self._zero, x))
        state, t = split_clock(x, self.forcing)
        clock = clock_field(x[:, -CLOCK:], self.forcing)
        return torch.cat([self._at_own_times(function, t, state), clock], 1)

    def _at(self, time: float | Tensor, x: Tensor) -> Tensor:
        return self.function(*self._arguments(self._zero + time, x.detach())).detach()

    def _at_own_times(self, function: Callable[..., Tensor], t: Tensor, x: Tensor) -> Tensor:
        if self.broadcasts_time:
            return function(*self._arguments(t[:, None], x))
        return torch.vmap(lambda t, x: function(*self._arguments(t, x[None]))[0])(t, x)

    def _arguments(self, t: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        if self._time_at is None:
            return (x,)
        return (t, x) if self._time_at == 0 else (x, t)


class Precise:
    """A field that takes and gives float64, inside `Field.precise`, and its solver's steps."""

    def __init__(self, field: Field, stepping: Stepping | None) -> None:
        self.field, self.stepping = field, stepping

    def __call__(self, x: Tensor) -> Tensor:
        return self.field(x.to(self.field.dtype)).detach().double()

    def advance(self, x: Tensor, stepping: Stepping) -> Tensor:
        return self.field.advance(x.to(self.field.dtype), stepping).detach().double()

    def jacobian(self, x: Tensor, stepping: Stepping | None = None) -> Tensor:
        """That of the field, or of one of its steps."""
        function = partial(self.field.advance, stepping=stepping) if stepping else self.field
        parts = x.to(self.field.dtype).split(2**13)
        return torch.cat([linearised(function, part)[1] for part in parts]).double()


@torch.enable_grad()
def linearised(
    field: Callable[[Tensor], Tensor], x: Tensor, *, graph: bool = False
) -> tuple[Tensor, Tensor]:
    """f(x) and Df(x), (batch, state, state). With `graph` both can be differentiated."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    values = field(x)
    # The added zero makes a constant field depend on x too.
    rows = [
        torch.autograd.grad(total, x, retain_graph=True, create_graph=graph)[0]
        for total in (values + 0 * x).sum(0)
    ]
    return values, torch.stack(rows, 1)


def _precise_copy(value: Tensor) -> Tensor:
    value = value.detach().to("cpu", copy=True)
    return (
        value.to(torch.cdouble)
        if value.is_complex()
        else value.double()
        if value.is_floating_point()
        else value
    )


def runge_kutta(field: Callable[[Tensor], Tensor], x: Tensor, step: float, count: int) -> Tensor:
    """The state after `count` classical fourth-order steps, the same as torchdyn's "rk4"."""
    for _ in range(count):
        x = advance(lambda _, y: field(y), x, step, "rk4")
    return x
