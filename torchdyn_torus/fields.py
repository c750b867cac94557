"""The one adapter from any vector field to a function of the state.

A field is a torchdyn `NeuralODE`, a module or a function, of `x` or of `(t, x)`, on states shaped
(batch, state). It is recognised by its attributes, so nothing here imports torchdyn.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# What is put back on a field's modules after use: the mode; torchdyn's counter and solver time;
# and the switch that lets a wave layer count an evaluation towards its Laplacian correction.
_SCRATCH = ("training", "nfe", "t", "tallying")


def is_neural_ode(candidate: object) -> bool:
    return isinstance(getattr(candidate, "vf", None), nn.Module) and hasattr(candidate, "solver")


class Field:
    """A vector field as a function of the state, with its trainable weights."""

    def __init__(self, field: Any) -> None:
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

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(*self._arguments(self._zero, x))

    def with_weights(self, weights: dict[str, Tensor], x: Tensor) -> Tensor:
        """The field with some weights replaced, for `torch.func`."""
        return torch.func.functional_call(self.module, weights, self._arguments(self._zero, x))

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
            {name: vars(module)[name] for name in _SCRATCH if name in vars(module)}
            for module in modules
        ]
        devices = [] if self.device.type == "cpu" else [self.device]
        try:
            self.module.eval()
            for module, trace in zip(modules, traces, strict=True):
                if "tallying" in trace:
                    vars(module)["tallying"] = False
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
    def precise(self, examples: Tensor) -> Iterator["Precise"]:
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
                copy = Field(self.function)
                try:
                    copy.check(examples)
                except ValueError as error:
                    if error.__cause__ is None or self.module is self.function:
                        raise
                    # A function may close over float32 tensors, which cannot be copied.
                    copy.dtype = torch.float32
                    copy.check(examples)
                yield Precise(copy)
            finally:
                for store, tensors in zip(stores, originals, strict=True):
                    store.update(tensors)

    def check(self, states: Tensor) -> None:
        """Raise unless the field maps each of these states to a velocity that it alone decides."""
        states = states.to(self.device, self.dtype)
        remedy = (
            f"The field must map (batch, {states.shape[1]}) to (batch, {states.shape[1]}), in the "
            "coordinates of the data. Pass the states that the solver sees, after any scaling, "
            "encoder or augmentation."
        )
        try:
            values = self(states).detach()
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"The field fails on the torus's states: {error}. {remedy}") from error
        if values.shape != states.shape:
            raise ValueError(f"The field returns shape {tuple(values.shape)}. {remedy}")
        # Loose enough for a matrix product that rounds differently on another row.
        slack = 1e-3 * float(values.nan_to_num(0, 0, 0).abs().max())
        if ((self(states.flip(0)).flip(0) - values).abs() > slack).any():
            raise ValueError(
                "The field's value at a state is random, or depends on the rest of the batch as "
                "with DataControl. Only a function of the state alone has an invariant torus."
            )
        for time in (0.37, 11.3):
            later = self.function(*self._arguments(self._zero + time, states))
            if ((later - values).abs() > slack / 100).any():
                raise ValueError(
                    "The field depends on time, and only an autonomous one is supported. Remove "
                    "DepthCat, Galerkin layers or other uses of t, or make any forcing part of the "
                    "state."
                )

    def _arguments(self, t: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        if self._time_at is None:
            return (x,)
        return (t, x) if self._time_at == 0 else (x, t)


class Precise:
    """A field that takes and gives float64, inside `Field.precise`."""

    def __init__(self, field: Field) -> None:
        self.field = field

    def __call__(self, x: Tensor) -> Tensor:
        return self.field(x.to(self.field.dtype)).detach().double()

    def jacobian(self, x: Tensor) -> Tensor:
        parts = x.to(self.field.dtype).split(2**13)
        return torch.cat([linearised(self.field, part)[1] for part in parts]).double()


@torch.enable_grad()
def linearised(field: Field, x: Tensor, *, graph: bool = False) -> tuple[Tensor, Tensor]:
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
        k1 = field(x)
        k2 = field(x.add(k1, alpha=step / 2))
        k3 = field(x.add(k2, alpha=step / 2))
        k4 = field(x.add(k3, alpha=step))
        x = x.add((k1 + k4).add(k2 + k3, alpha=2), alpha=step / 6)
    return x
