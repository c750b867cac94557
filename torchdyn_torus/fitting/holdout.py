"""Keeps data back from the fit, and compares models by how they forecast it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..geometry.torus import left_inverse
from .locate import locate
from .model import Model
from .outliers import inliers
from .samples import NOISE_FLOOR, Samples

# The data is split into PARTS parts, of which one is held out.
PARTS = 4
# Whole recordings are held out when there are at least MIN_RECORDINGS of them, and the typical one
# holds at most FEW_CYCLES cycles.
MIN_RECORDINGS = 8
FEW_CYCLES = 3.0
# The limit on cycles if only part of the state shows, when chaos passes for a torus for longer.
FEW_CYCLES_IF_PARTIAL = 8.0
# Maximum number of states that a held-out recording is forecast from, each on its own.
ORIGINS = 4
# Rough caps on the short recordings held out, and on the samples forecast at the ends of long ones.
MAX_HELD_RECORDINGS = 64
MAX_HELD_SAMPLES = 10_000
# Maximum number of samples forecast from one state.
MAX_TARGETS = 32
# The ratio of median errors within which two forecasts tie.
TIE_RATIO = 1.5


@dataclass(frozen=True)
class Forecast:
    """A model's errors on the held-out samples, and which of those samples are inliers to it."""

    errors: Tensor
    inlying: Tensor
    targets: Samples

    def mean_squares(self, kept: Tensor) -> Tensor:
        """Each channel's weighted mean square error over the kept samples."""
        weights = self.targets.weights[kept]
        return (weights * self.errors[kept] ** 2).sum(0) / weights.sum(0).clamp(min=1e-9)

    @cached_property
    def distances(self) -> Tensor:
        return self.errors.square().mean(1).sqrt()

    def comparable(self, rival: "Forecast") -> Tensor:
        """The samples to compare on: the inliers of the typically better forecast.

        Where neither is typically better, a sample that only one of them gets right counts too.
        """
        better, worse = sorted((self, rival), key=lambda side: float(side.distances.median()))
        if worse.distances.median() > TIE_RATIO * better.distances.median():
            return better.inlying
        return better.inlying | (worse.inlying & (worse.distances < better.distances / 2))

    def gain_over(self, rival: "Forecast", blocks: Tensor) -> tuple[float, float]:
        """The log ratio of the rival's mean square error to this one's, with its standard error.

        It is the mean over the channels that either forecast has an error in.
        """
        kept = self.comparable(rival)
        ours, theirs = (side.mean_squares(kept) + NOISE_FLOOR**2 for side in (self, rival))
        channels = max(1, int((ours.maximum(theirs) > 2 * NOISE_FLOOR**2).sum()))
        weights = self.targets.weights * kept[:, None]
        shares = weights / weights.sum(0).clamp(min=1e-9)
        floor = NOISE_FLOOR**2
        changes = (rival.errors**2 + floor) / theirs - (self.errors**2 + floor) / ours
        block_sums = blocks.bincount((shares * changes).sum(1))
        count = len(blocks.unique())
        error = math.sqrt(float(block_sums.square().sum()) * count / max(1, count - 1))
        return float((theirs / ours).log().sum()) / channels, error / channels


@dataclass(frozen=True)
class Holdout:
    """Samples to fit, and samples to forecast.

    Long recordings give up their ends. Short ones are held out whole and forecast from a single
    state, as a neural ODE would have to: with free phases, almost anything fits a short recording.
    If the channels are `partial`, no state tells the phases, and half of a recording does.

    Attributes:
        held: The samples kept back.
        starts: The samples that each forecast starts from, as a recording of its own; or None
            where the forecast goes on from the training samples.
        targets: The samples to forecast. With `starts`, each has its start's recording index.
        blocks: For each target, the group that its errors are correlated within.
    """

    train: Samples
    held: Samples
    starts: Samples | None
    targets: Samples
    blocks: Tensor

    @classmethod
    def split(cls, samples: Samples, frequency: float, partial: bool) -> "Holdout":
        """Split the samples. Their strongest `frequency` tells short recordings from long ones."""
        usable = (samples.lengths > 1).nonzero().flatten()
        few = FEW_CYCLES_IF_PARTIAL if partial else FEW_CYCLES
        if len(usable) < MIN_RECORDINGS or frequency * samples.span > math.tau * few:
            last = samples.lengths[samples.recording_index] - 1
            late = PARTS * samples.positions > (PARTS - 1) * last
            targets = samples[late].thinned(MAX_HELD_SAMPLES)
            return cls(samples[~late], samples[late], None, targets, targets.blocks)

        # Ordered by size, the choice is representative and independent of the order given.
        sizes = samples.per_recording(samples.values.square().sum(1)) / samples.lengths
        usable = usable[sizes[usable].argsort(stable=True)]
        every = max(PARTS, len(usable) // MAX_HELD_RECORDINGS)
        is_held = torch.isin(samples.recording_index, usable[every // 2 :: every])
        held = samples[is_held]
        given, hidden = _from_halves(held) if partial else _from_states(held)
        starts, targets = _relabelled(held, given), _relabelled(held, hidden)
        blocks = held.recording_index[torch.cat(hidden)]
        return cls(samples[~is_held], held, starts, targets, blocks)

    @property
    def short(self) -> bool:
        return self.starts is not None

    @property
    def kind(self) -> str:
        return "short" if self.short else "long"

    def forecast(self, model: Model) -> Forecast:
        model = self._located(model)
        return Forecast(model.residuals(self.targets), inliers(model, self.targets), self.targets)

    def expected_squares(self, model: Model) -> Tensor:
        """The square error at each target of a short recording, if the model were true.

        It is the noise of the target, and what the noise of its start does to the phases.
        """
        assert self.starts is not None
        model, starts, targets = self._located(model), self.starts, self.targets
        before, after = (model.tangents(model.angles(part)) for part in (starts, targets))
        weighted = before * (starts.weights / model.noise**2)[..., None]
        curvature = starts.per_recording(weighted.mT @ before)
        covariance = left_inverse(curvature)[targets.recording_index]
        return model.noise**2 / targets.weights + (after @ covariance * after).sum(-1)

    def _located(self, model: Model) -> Model:
        if self.starts is None:
            return model
        blank = model.phases.new_zeros(self.starts.count, model.dim)
        return locate(replace(model, phases=blank), self.starts)


def _from_states(held: Samples) -> tuple[list[Tensor], list[Tensor]]:
    """The rows that each forecast starts from and is judged on: one state, and those after it."""
    observed = (held.weights > 0).sum(1)
    starts, targets = [], []
    for rows in _rows(held):
        early = rows[: len(rows) // 2]
        early = early[observed[early] == observed[early].max()]
        for origin in early[:: -(-len(early) // ORIGINS)]:
            ahead = rows[rows > origin]
            starts.append(origin[None])
            targets.append(ahead[:: -(-len(ahead) // MAX_TARGETS)])
    return starts, targets


def _from_halves(held: Samples) -> tuple[list[Tensor], list[Tensor]]:
    """The rows that each forecast starts from and is judged on: half a recording, and the rest.

    This suits channels that show part of the state. Backward counts as much as forward: chaos
    forgets where it came from, and a torus does not.
    """
    early, late = zip(*(rows.tensor_split(2) for rows in _rows(held)), strict=True)
    return [*early, *late], [*late, *early]


def _rows(samples: Samples) -> tuple[Tensor, ...]:
    return torch.arange(len(samples)).split(samples.lengths[samples.lengths > 0].tolist())


def _relabelled(samples: Samples, groups: list[Tensor]) -> Samples:
    """Each group of rows as a recording of its own."""
    recording_index = torch.repeat_interleave(torch.tensor([len(rows) for rows in groups]))
    return replace(samples[torch.cat(groups)], recording_index=recording_index, count=len(groups))
