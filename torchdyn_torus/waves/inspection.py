"""What a trained `WFB` has learned."""

from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

from .wfb import WFB


@torch.no_grad()
def parameters(layer: WFB) -> pd.DataFrame:
    """Each channel's A = A_x A_t, k (its norm, if dense), ω and θ = θ_x + θ_t in (−π, π]."""
    offset = layer.phase_x.cpu().double() + layer.phase_t.cpu()
    columns = {
        "amplitude": layer.amplitude_x * layer.amplitude_t,
        "wavenumber": layer.wavenumber.norm(dim=1) if layer.dense else layer.wavenumber,
        "frequency": layer.frequency,
        "phase": offset.sin().atan2(offset.cos()),
    }
    table = pd.DataFrame({name: column.tolist() for name, column in columns.items()})
    return table.rename_axis("channel")


@torch.no_grad()
def correlations(
    layer: WFB, x: Tensor, dt: Tensor | float, quantity: Tensor, mask: Tensor | None = None
) -> pd.Series:
    """Spearman's correlation of each parameter with a quantity of the samples, such as speed.

    A sample's value of a parameter is the mean over the channels, weighted by the size of their
    response to it. `quantity` has the leading shape of `x`, or the first axes of that shape to
    give one value to each sequence.
    """
    quantity = torch.as_tensor(quantity)
    if not quantity.ndim or quantity.shape != x.shape[:-1][: quantity.ndim]:
        raise ValueError(
            f"quantity has shape {tuple(quantity.shape)} but x has shape {tuple(x.shape)}. Give "
            "one value for each position, or for each sequence."
        )
    sizes = layer(x, dt, mask).abs().cpu().double().reshape(quantity.numel(), -1, layer.channels)
    sizes = sizes.sum(1)
    table = parameters(layer)
    means = (sizes / sizes.sum(1, keepdim=True)).numpy() @ table.to_numpy()
    values = pd.Series(quantity.flatten().tolist())
    return pd.DataFrame(means, columns=table.columns).corrwith(values, method="spearman")


@torch.no_grad()
def interval_effects(error: Callable[[Tensor], Tensor | float], dt: Tensor) -> pd.DataFrame:
    """A model's error when its intervals are changed at inference, and the relative change.

    Args:
        error: Runs the model with the given intervals and returns its error.
        dt: The real intervals, (..., time), with each sequence's leading 0. That 0 stays.
    """
    first, rest = dt[..., :1], dt[..., 1:]
    changes = {
        "real": rest,
        "constant": rest.nanmean().expand_as(rest),
        "reversed": rest.flip(-1),
        "halved": rest / 2,
        "doubled": rest * 2,
    }
    errors = pd.Series({k: float(error(torch.cat([first, v], -1))) for k, v in changes.items()})
    return pd.DataFrame({"error": errors, "change": errors / errors["real"] - 1})
