"""The one adapter from any vector field to a function of the state.

A field is a torchdyn `NeuralODE`, a module or a function, of `x` or of `(t, x)`, on a batch of
states. It is recognised by its attributes, so nothing here imports torchdyn.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..numerics import forked_rng, full_precision, on_the_users_device, uncompiled
from .forcing import CLOCK, clock_field, clock_flow, split_clock
from .stepping import Stepping, advance, is_neural_ode

# What is put back on a field's modules after use: the mode, and torchdyn's counter and solver time.
_SCRATCH = ("training", "nfe", "t")
# What is switched off meanwhile: a wave layer's counting of evaluations towards its Laplacian
# correction, and the column that torchdyn adds to the state for an `integral_loss`.
_SWITCHES = ("tallying", "sensitivity")

Weights = dict[str, Tensor]


class Field:
    """A vector field as a function of flat states (batch, state), with its trainable weights.

    Args:
        field: A `NeuralODE`, a module or a function.
        forcing: The frequency with which it depends on time. The state then ends in a clock.
        state_shape: The shape in which it takes one state, if that has several axes.
    """

    def __init__(
        self, field: Any, forcing: float | None = None, state_shape: Sequence[int] = ()
    ) -> None:
        self.forcing, self.state_shape = forcing, tuple(state_shape)
        self.function: Callable[..., Tensor] = field.vf if is_neural_ode(field) else field
        self.module = self.function if isinstance(self.function, nn.Module) else nn.Module()
        self.weights = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        example = next(self.module.parameters(), torch.zeros((), dtype=torch.float64, device="cpu"))
        self.dtype, self.device = example.dtype, example.device
        original = getattr(self.function, "_orig_mod", self.function)
        signature = inspect.signature(getattr(original, "forward", original))
        positional = [p for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
        required = sum(parameter.default is parameter.empty for parameter in positional)
        names = [parameter.name for parameter in positional]
        self._time_at = names.index("t") if "t" in names else 0 if required > 1 else None
        self._zero = example.new_zeros(())
        # What `check` finds out: whether the function takes a column of times, one for each
        # state, and whether it differentiates inside without turning gradients on itself.
        self.broadcasts_time = self._needs_grad = False

    def __call__(self, x: Tensor) -> Tensor:
        if self.forcing is None:
            return self._call(self._zero, x)
        state, t = split_clock(x, self.forcing)
        return torch.cat([self.at(t, state), clock_field(x[:, -CLOCK:], self.forcing)], 1)

    def at(self, t: Tensor, x: Tensor) -> Tensor:
        """The velocities of states without a clock, each at its own time."""
        if self.forcing is None:
            return self._call(self._zero, x)
        if self.broadcasts_time:
            return self._call(t.reshape(-1, *[1] * max(1, len(self.state_shape))), x)
        return torch.vmap(lambda t, x: self._call(t, x[None])[0])(t, x)

    def advance(self, x: Tensor, stepping: Stepping) -> Tensor:
        """The states one solver step later."""
        size, solver = stepping.size, stepping.solver
        if self.forcing is None:
            return advance(lambda _, y: self(y), x, size, solver)
        state, t = split_clock(x, self.forcing)
        state = advance(lambda s, y: self.at(t + s * size, y), state, size, solver, stepping.lagged)
        return torch.cat([state, clock_flow(x[:, -CLOCK:], self.forcing, size)], 1)

    def native(self, values: Tensor) -> Tensor:
        """The values in the field's dtype and on its device."""
        return values.to(self.dtype).to(self.device)

    def copy_weights(self) -> Weights:
        return {name: weight.detach().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name].to(weight.dtype))

    @contextmanager
    def borrowed(self, *, grad: bool = False) -> Iterator[None]:
        """Run the field uncompiled, in evaluation mode and full precision, and leave no trace."""
        with ExitStack() as stack:
            for module in self.module.modules():
                own = vars(module)
                trace = {name: own[name] for name in _SCRATCH + _SWITCHES if name in own}
                stack.callback(own.update, trace)
                switches = (name for name in _SWITCHES if isinstance(own.get(name), bool | str))
                own.update(dict.fromkeys(switches, False))
            self.module.eval()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(full_precision())
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(forked_rng([self.device]))
            stack.enter_context(uncompiled())
            yield

    def check(self, states: Tensor) -> None:
        """Raise unless the field maps each of these states to a velocity that it alone decides."""
        states = self.native(states)
        x = states if self.forcing is None else states[:, :-CLOCK]
        if any(hasattr(module, "_control") for module in self.module.modules()):
            raise ValueError(
                "With DataControl each first state has a field of its own, and no one torus can "
                "be invariant under all of them. Remove DataControl."
            )
        try:
            values = self._first_values(x)
            others = self._probe(0, x[1:].flip(0)).flip(0)
        except Exception as error:
            problem = f"The field fails on the data's states: {error}."
            raise ValueError(f"{problem} {self._remedy(x)}") from error
        if values.shape != x.shape:
            raise ValueError(f"The field returns shape {tuple(values.shape)}. {self._remedy(x)}")
        # Loose enough for a matrix product that rounds differently on another row.
        slack = 1e-3 * float(values.nan_to_num(0, 0, 0).abs().max())
        if ((others - values[1:]).abs() > slack).any():
            raise ValueError(
                "The field's value at a state is random, or depends on the rest of the batch. "
                "Only a function of the state alone has an invariant torus."
            )
        if self.forcing is not None:
            self._check_forced(x, math.tau / self.forcing, slack)
        elif any(((self._probe(t, x) - values).abs() > slack / 100).any() for t in (0.37, 11.3)):
            raise ValueError(
                "The field depends on time. If it is periodic in t, pass its frequency as "
                "forcing=. Otherwise remove DepthCat, Galerkin layers or other uses of t."
            )

    def _first_values(self, x: Tensor) -> Tensor:
        with suppress(RuntimeError):
            return self._probe(0, x)
        self._needs_grad = True
        return self._probe(0, x)

    def _remedy(self, x: Tensor) -> str:
        """What to do about a field that cannot take these states."""
        shape = ", ".join(map(str, self.state_shape or x.shape[1:]))
        remedy = (
            f"The field must map (batch, {shape}) to (batch, {shape}), in the coordinates of the "
            "data. Pass the states that the solver sees, after any scaling or augmentation, or "
            "pass your encoder as encode=, or a shape of several axes as state_shape=."
        )
        stored = sorted(
            {
                name
                for module in self.module.modules()
                if not type(module).__module__.startswith(("torch.", "torchdyn."))
                for name, value in vars(module).items()
                if (value is None or isinstance(value, Tensor)) and not name.startswith("_")
            }
        )
        if not stored:
            return remedy
        return (
            f"It may read an input that is stored on it before each solve, in {stored}. Then each "
            "recording has a field of its own, and no one torus or fit serves them all: make a "
            f"constant input a channel of the state. Otherwise: {remedy}"
        )

    def _check_forced(self, x: Tensor, period: float, slack: float) -> None:
        times = period * torch.linspace(0.05, 0.9, len(x)).to(x)
        first, later = (
            torch.cat([self._probe(t + shift, y[None]) for t, y in zip(times, x, strict=True)])
            for shift in (0, period)
        )
        if ((later - first).abs() > slack).any():
            raise ValueError(
                f"The field does not repeat after the forcing's period of {period:.6g}. Let it see "
                "t only through the sine and cosine of that frequency and its multiples."
            )
        for self.broadcasts_time in (True, False):
            with suppress(RuntimeError, IndexError, TypeError, ValueError):
                together = self.at(times, x).detach()
                if together.shape == x.shape and not ((together - first).abs() > slack).any():
                    return
        raise ValueError(
            "The forced field cannot be evaluated at a batch of times. Compute its forcing with "
            "torch's functions of t, and not with math, NumPy or float(t)."
        )

    def _probe(self, time: float | Tensor, x: Tensor) -> Tensor:
        return self._call(self._zero + time, x.detach()).detach()

    def _call(self, t: Tensor, x: Tensor) -> Tensor:
        if self._needs_grad and not torch.is_grad_enabled():
            with torch.enable_grad():
                return self._call(t, x).detach()
        # A view of its own, since a field that differentiates sets `requires_grad` on its argument.
        x = x if x.requires_grad else x.detach()
        if shaped := len(self.state_shape) > 1:
            x = x.reshape(len(x), *self.state_shape)
        arguments = (x,) if self._time_at is None else (t, x) if self._time_at == 0 else (x, t)
        with on_the_users_device():
            values = self.function(*arguments)
        return values.flatten(1) if shaped else values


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


def gradients(
    outputs: Tensor, inputs: Sequence[Tensor], multipliers: Tensor, *, graph: bool = False
) -> list[Tensor]:
    """The gradients of Σ multipliers · outputs, which can be taken again. Unused inputs get 0."""
    if not inputs or not outputs.requires_grad:
        return [torch.zeros_like(value) for value in inputs]
    with torch.enable_grad():
        options = {"retain_graph": True, "create_graph": graph, "materialize_grads": True}
        return list(torch.autograd.grad(outputs, inputs, multipliers, **options))
