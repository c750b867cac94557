"""Where a comb's search starts: the peaks of the power summed over the first harmonics."""

import math

import torch
from torch import Tensor

# The most cycles of the band that one sequence may span. Its transform then takes 80 MB.
MOST_CYCLES = 2**20
# The grid points to a peak's width, 2π / span. Each run of as many gives at most one start.
OVERSAMPLING = 5
# The harmonics whose power is summed. The second finds waveforms whose halves are nearly alike.
ORDERS = (1, 2)
# One FFT covers this many rates for each sample. Short ones stay in cache, but each must spread the
# samples again.
RATES_PER_SAMPLE = 16
# Work goes in blocks of this many numbers, which bounds the memory.
BLOCK = 2**19


def peaks(times: Tensor, values: Tensor, band: Tensor, harmonics: int, count: int) -> Tensor:
    """The `count` strongest rates of each sequence, (sequences, count).

    A sequence's grid depends on its own span alone, whatever else is in the batch.

    Args:
        times: From −1 to 1, (sequences, time).
        values: Weighted and centred, (sequences, features, time).
        band: The least and the greatest rate, (sequences, 2).
        harmonics: How many the comb has.
        count: How many rates to return.
    """
    cycles = band.diff() / math.pi
    most = max(cycles.flatten().tolist(), default=0)
    if most > MOST_CYCLES:
        raise ValueError(
            f"A sequence spans {most:.3g} cycles of the frequencies to search, and the limit is "
            f"{MOST_CYCLES:,}. Check that max_frequency is in radians per unit of t, and that "
            "padding is masked. Otherwise narrow the band, or split the sequence."
        )
    runs = cycles.ceil().clamp(min=count)
    low, spacing = band[:, :1], band.diff() / (OVERSAMPLING * runs)
    rates = band.new_empty(len(band), count)
    height = max(1, int(BLOCK / (2 * OVERSAMPLING * max(most, count, times.shape[1]))))
    for rows in (slice(first, first + height) for first in range(0, len(band), height)):
        size, grid = OVERSAMPLING * int(runs[rows].max()), (low[rows], spacing[rows])
        power = _power(times[rows], values[rows], *grid, size, ORDERS[:harmonics])
        best = torch.max_pool1d(power, OVERSAMPLING)
        beyond = torch.arange(best.shape[1], device=best.device) >= runs[rows]
        chosen = best.masked_fill_(beyond, -1).topk(count).indices
        within = power.unfold(1, OVERSAMPLING, OVERSAMPLING).take_along_dim(chosen[..., None], 1)
        places = OVERSAMPLING * chosen + within.argmax(-1)
        inner = (places > 0) & (places < OVERSAMPLING * runs[rows] - 1)
        shifts = _vertex(power, places).where(inner, 0).to(band.dtype)
        rates[rows] = low[rows] + spacing[rows] * (places + shifts)
    return rates


def _vertex(power: Tensor, places: Tensor) -> Tensor:
    """How far from each place the parabola through it and its neighbours peaks, if it is a peak."""
    left, centre, right = (
        power.gather(1, (places + side).clamp(0, power.shape[1] - 1)) for side in (-1, 0, 1)
    )
    shifts = (right - left) / (2 * (2 * centre - left - right))
    return shifts.where(centre > torch.maximum(left, right), 0)


def _power(
    times: Tensor,
    values: Tensor,
    low: Tensor,
    spacing: Tensor,
    size: int,
    orders: tuple[int, ...],
) -> Tensor:
    """Σ |Σ value · exp(−i h rate · time)|² over features and harmonics h.

    It is given at the rates low + k · spacing, for `size` values of k or a few more. Each stretch
    of them is shifted to zero. Each sample is then spread over four points of an even grid of times
    by a cubic B-spline, and half of that grid's FFT gives the stretch, with aliases below 2%.
    """
    width = 2 ** math.ceil(math.log2(min(size, RATES_PER_SAMPLE * times.shape[1])))
    middles = low + spacing * torch.arange(width // 2, size + width // 2, width, device=low.device)
    power = torch.zeros(*middles.shape, width, dtype=torch.float32, device=low.device)
    for order in orders:
        position = (times * spacing * (order * width / math.pi))[..., None]
        nodes = position.floor() + torch.arange(-1, 3, device=low.device)
        distance = (nodes - position).abs()
        spline = ((2 - distance) ** 3 - 4 * (1 - distance).clamp(min=0) ** 3) / 6
        # A quarter turn for each node moves the stretch to the first half of the FFT.
        shares = _phasors(math.pi / 2 * nodes) * spline.float()
        shifts = _phasors(middles[..., None] * (-order * times[:, None]))
        places = (nodes.long() % (2 * width)).view(len(times), 1, -1, 1)
        for feature in values.float().unbind(1):
            spread = (shifts[..., None] * (shares * feature[..., None])[:, None]).flatten(2)
            grid = power.new_zeros(*middles.shape, 2 * width, 2)
            grid.scatter_add_(2, places.expand(*spread.shape, 2), torch.view_as_real(spread))
            transform = torch.fft.fft(torch.view_as_complex(grid))[..., :width]
            for part in (transform.real, transform.imag):
                power.addcmul_(part, part)
    offsets = torch.arange(-width // 2, width // 2, device=low.device) / (2 * width)
    return power.div_(offsets.sinc() ** 8).flatten(1)


def _phasors(angles: Tensor) -> Tensor:
    return torch.complex(angles.cos().float(), angles.sin().float())
