"""`TorusLoss`: the collocation loss, for training a field towards a torus by gradient descent."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import NoTorusError
from ..fields import Field, linearised
from ..geometry import fourier, spectral
from ..geometry.embedding import obstruction
from ..geometry.frames import normal_basis
from ..geometry.torus import Torus
from ..numerics import Float64Module, on_the_cpu

# The highest mode that is learned, at first and at last.
FIRST_MODE, LAST_MODE = 2, 8
# The least rate of attraction by default, as a share of the rate at which the state turns.
RATE_SHARE = 0.25
# The grid on which the first normal frame is built, and the size of its modes that are kept.
FRAME_GRID = {1: 256, 2: 48, 3: 20}
FRAME_FLOOR = 1e-5
# Each call moves the grid by these shares of a turn, which never repeat. A fixed grid would leave
# the field free between its points.
GRID_STEPS = (math.sqrt(2), math.sqrt(3), math.sqrt(5))


class TorusLoss(Float64Module):
    r"""The loss that makes a torus invariant and attracting: `TorusLoss(torus)(field)`.

    .. math::
        R = f(K) - DK\,\omega, \qquad S = Df(K)\,N - DN\,\omega - N \Lambda

        L = \langle \|R\|^2 \rangle + \lambda_N \langle \|S\|_F^2 \rangle
            + \lambda_A \|\hat K\|^2 + \lambda_G G

    The frame N is learned: give this module's parameters to your optimiser. At each phase Λ is
    the best match among rates that attract, since with any rates S would not object to a torus
    that repels. The gauge G keeps N orthonormal, and a learned K from shrinking or shearing.
    States and time are measured in the torus's own size and speed, so L has no unit.

    Args:
        torus: The torus, or where it starts. It is copied.
        normal_weight: λ_N. With 0 the loss is R alone.
        rate: The least rate of attraction. By default a quarter of the rate at which the state
            typically turns.
        learn_torus: Whether K is learned too.
        learn_frequencies: Whether ω is.
        decay: λ_A, for a learned K.
        gauge_weight: λ_G.
        ramp: The training calls over which the highest learned mode rises from 2 to 8.
        grid: Phases on each axis. By default 64, 17 or 9 for one, two or three frequencies.
        state_shape: The shape in which the field takes one state, if that has several axes.

    Attributes:
        terms: The unweighted "invariance", "normal", "decay" and "gauge" of the last call.
        rates: Λ at that call's phases.
    """

    calls: Tensor
    wavevectors: Tensor
    unit: Tensor

    @on_the_cpu()
    def __init__(
        self,
        torus: Torus,
        *,
        normal_weight: float = 0.1,
        rate: float | None = None,
        learn_torus: bool = False,
        learn_frequencies: bool = False,
        decay: float = 1e-6,
        gauge_weight: float = 0.1,
        ramp: int = 500,
        grid: int | None = None,
        state_shape: Sequence[int] = (),
    ) -> None:
        super().__init__()
        dim, size = torus.dim, torus.state_size
        self.sizes = [grid or {1: 64, 2: 17, 3: 9}[dim]] * dim
        if min(normal_weight, decay, gauge_weight, rate or 0, ramp, self.sizes[0]) < 0:
            raise ValueError("The weights, rate, ramp and grid of a TorusLoss cannot be negative.")
        start = Torus.from_series(torus.frequencies, torus.wavevectors, torus.coefficients)
        if reason := obstruction(start):
            raise NoTorusError(reason)
        self.register_buffer("unit", start.unit)
        start.coefficients.div_(self.unit)
        self.start, self.first_frame = start, _first_frame(start)
        self.speed = start.speed
        self.first_shear = float(_shear(start.tangents(fourier.scatter(1024, dim))))
        self.rate = RATE_SHARE * self.speed if rate is None else rate
        self.normal_weight, self.decay, self.gauge_weight = normal_weight, decay, gauge_weight
        self.ramp, self.learn_torus = ramp, learn_torus

        # What is learned is a change from the start, so the start keeps all its own modes.
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("wavevectors", fourier.box([LAST_MODE] * dim))
        rows, zeros = 1 + 2 * len(self.wavevectors), self.unit.new_zeros
        self.torus_change = nn.Parameter(zeros(rows, size), learn_torus)
        self.frame_change = nn.Parameter(zeros(rows, size * (size - dim)))
        self.log_speedup = nn.Parameter(zeros(dim), learn_frequencies)
        self.terms: dict[str, Tensor] = {}
        self.rates: Tensor | None = None
        self.state_shape, self._checked = tuple(state_shape), False

    @property
    def frequencies(self) -> Tensor:
        return self.start.frequencies * self.log_speedup.exp()

    @property
    def torus(self) -> Torus:
        """A copy of the torus as it now stands."""
        with torch.no_grad():
            wavevectors, coefficients = self._torus_series()
            return Torus.from_series(self.frequencies, wavevectors, coefficients * self.unit)

    def resonances(self, within: float = 0.01) -> dict[tuple[int, ...], float]:
        """Each k·ω of the learned modes that is under this share of the lowest frequency.

        Such a mode hardly turns, so R barely constrains it and the field may lock its phases.
        """
        frequencies = self.frequencies.detach()
        rates = self.wavevectors.to(frequencies) @ frequencies
        near = rates.abs() < within * frequencies.min()
        return dict(
            zip(map(tuple, self.wavevectors[near].tolist()), rates[near].tolist(), strict=True)
        )

    def forward(self, field: Any) -> Tensor:
        """The loss of a `NeuralODE`, a module or a function, in that field's dtype."""
        adapted, graph = Field(field, None, self.state_shape), torch.is_grad_enabled()
        with adapted.borrowed(grad=graph):
            shift = math.tau * (self.calls * self.unit.new_tensor(GRID_STEPS[: self.start.dim]) % 1)
            series = self._torus_series()
            states, tangents = self._on_grid(*series, shift)
            x = adapted.native(states * self.unit)
            if not self._checked:
                adapted.check(x[:16].detach())
                self._checked = True
            zero = states.new_zeros(())
            terms = dict.fromkeys(("normal", "decay", "gauge"), zero)
            if self.normal_weight:
                values, jacobians = linearised(adapted, x, graph=graph)
                scaled = jacobians.to(states) * self.unit / self.unit[:, None]
                terms["normal"], terms["gauge"] = self._normal_terms(scaled, shift)
            else:
                values = adapted(x)
            defect = values.to(states) / self.unit - tangents @ self.frequencies
            terms["invariance"] = defect.square().sum(1).mean() / self.speed**2
            if self.learn_torus:
                terms["decay"] = series[1][1:].square().sum()
                variance = terms["decay"] / self.start.coefficients[1:].square().sum()
                shear = (_shear(tangents) - self.first_shear).relu()
                terms["gauge"] = terms["gauge"] + (variance - 1).square() + shear
            weights = {
                "normal": self.normal_weight,
                "decay": self.decay,
                "gauge": self.gauge_weight,
            }
            total = terms["invariance"] + sum(weights[name] * terms[name] for name in weights)
        self.terms = {name: term.detach() for name, term in terms.items()}
        self.calls = self.calls + (self.training and graph)
        return adapted.native(total)

    def _normal_terms(self, jacobians: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """⟨‖S‖²⟩, and how far N is from orthonormal."""
        first = self.first_frame
        values, slopes = self._on_grid(*self._changed(first, self.frame_change), shift)
        frame = values.unflatten(1, (len(self.unit), -1))
        motion = jacobians @ frame - (slopes @ self.frequencies).reshape_as(frame)
        metric = frame.mT @ frame
        with torch.no_grad():
            rates = torch.linalg.solve(metric, frame.mT @ motion).nan_to_num(0, 0, 0)
            # The mean of the greatest stretching bounds the top exponent. What it lacks of the
            # least rate is taken off the most stretched direction.
            stretches, directions = torch.linalg.eigh((rates + rates.mT) / 2)
            excess, worst = (stretches[:, -1].mean() + self.rate).relu(), directions[..., -1:]
            self.rates = rates - excess * worst @ worst.mT
        normal = (motion - frame @ self.rates).square().sum((1, 2)).mean() / self.speed**2
        return normal, (metric - torch.eye(metric.shape[-1]).to(metric)).square().sum((1, 2)).mean()

    def _torus_series(self) -> tuple[Tensor, Tensor]:
        if self.learn_torus:
            return self._changed(self.start, self.torus_change)
        return self.start.wavevectors, self.start.coefficients

    def _changed(self, first: Torus, change: Tensor) -> tuple[Tensor, Tensor]:
        """One series for a start plus its change, up to the highest mode so far."""
        share = min(1.0, int(self.calls) / max(1, self.ramp))
        highest = FIRST_MODE + int(share * (LAST_MODE - FIRST_MODE))
        active = (self.wavevectors.abs().amax(1) <= highest).nonzero().flatten()
        # Adam moves every number alike, so high modes are scaled down to keep the change smooth.
        orders = self.wavevectors[active].abs().sum(1).square()[:, None, None]
        waves = torch.cat(
            [fourier.pairs(first.coefficients), fourier.pairs(change)[active] / orders]
        )
        both = torch.cat([first.wavevectors, self.wavevectors[active]])
        wavevectors, places = both.unique(dim=0, return_inverse=True)
        merged = waves.new_zeros(len(wavevectors), *waves.shape[1:]).index_add(0, places, waves)
        return wavevectors, torch.cat([first.coefficients[:1] + change[:1], merged.flatten(0, 1)])

    def _on_grid(
        self, wavevectors: Tensor, coefficients: Tensor, shift: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A series (points, channels) and its derivatives (points, channels, dim), by one FFT."""
        both = torch.cat([coefficients[..., None], fourier.gradient(coefficients, wavevectors)], -1)
        values = spectral.sample(wavevectors, both.flatten(1), self.sizes, shift)
        values = values.reshape(-1, *both.shape[1:])
        return values[..., 0], values[..., 1:]


def _first_frame(torus: Torus) -> Torus:
    """An orthonormal normal frame, with its entries as the channels of a series."""
    slopes = fourier.gradient(torus.coefficients, torus.wavevectors)
    sizes = [FRAME_GRID[torus.dim]] * torus.dim
    tangents = spectral.sample(torus.wavevectors, slopes.flatten(1), sizes)
    frame = normal_basis(tangents.unflatten(-1, slopes.shape[1:]))
    return Torus.from_series(torus.frequencies, *spectral.series(frame, torus.dim, FRAME_FLOOR))


def _shear(tangents: Tensor) -> Tensor:
    """The mean sum of the squared cosines between different tangents."""
    directions = nn.functional.normalize(tangents, dim=-2)
    return (directions.mT @ directions).triu(1).square().sum((-2, -1)).mean()
