"""The Laplacian correction, in closed form.

With P = (λ/2) Σ k⁴ f² averaged over the positions that `backward` passed through,

    ∂P/∂A_t = λ k⁴ A_x² A_t ⟨cos² φ⟩
    ∂P/∂ω = λ k⁴ A_x² A_t² ⟨Δt cos φ sin φ⟩
    ∂P/∂θ_t = λ k⁴ A_x² A_t² ⟨cos φ sin φ⟩
"""

from collections.abc import Callable, Container

import torch
from torch import Tensor, nn

from .wfb import CORRECTED, WFB


def apply_laplacian(model: nn.Module, *, factor: float = 1.0) -> None:
    """Give each `WFB` in the model its Laplacian correction, in a hand-written training loop.

    Call it once a step: after the last `backward` and any `GradScaler.unscale_`, and before
    clipping and `optimizer.step`. Pass a `DistributedDataParallel` model whole, so that the
    positions of all processes count.

    Args:
        model: A layer, or any module that holds some.
        factor: Multiplies each layer's λ, for a schedule.
    """

    def total(sums: Tensor) -> Tensor:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            torch.distributed.all_reduce(sums, group=model.process_group)
        return sums

    for layer in layers_of(model):
        correct(layer, total, factor)


def layers_of(model: nn.Module) -> list[WFB]:
    return [module for module in model.modules() if isinstance(module, WFB)]


@torch.no_grad()
def correct(
    layer: WFB,
    total: Callable[[Tensor], Tensor],
    factor: float,
    stepped: Container[int] | None = None,
    finite: bool = False,
) -> None:
    """Write one layer's correction into its gradients.

    Args:
        layer: The layer.
        total: Adds up a tensor over all processes.
        factor: Multiplies λ.
        stepped: The ids of the parameters that are about to be stepped, if not all are. The
            others' corrections wait for their own optimiser.
        finite: Drop a correction that has overflowed.
    """
    if not layer.laplacian_weight:
        return
    tally, parameters = layer.tally, {name: getattr(layer, name) for name in CORRECTED}
    due = [name for name, value in parameters.items() if stepped is None or id(value) in stepped]
    if not due:
        return
    if not any(name in tally.pending for name in due):
        terms = _gradients(layer, total(tally.take()), factor)
        terms = terms.nan_to_num(0, 0, 0) if finite else terms
        tally.pending = dict(zip(CORRECTED, terms.unbind(), strict=True))
    for name in due:
        gradient, term = parameters[name].grad, tally.pending.pop(name, None)
        if gradient is not None and term is not None:
            (gradient.add_ if layer.laplacian_rule == "add" else gradient.copy_)(term)


def _gradients(layer: WFB, sums: Tensor, factor: float) -> Tensor:
    wavenumber, amplitude_t = layer.wavenumber.to(sums.dtype), layer.amplitude_t
    squares = wavenumber * wavenumber
    root = (squares.sum(1) if layer.dense else squares).mul_(layer.amplitude_x)
    terms, count = sums.split_with_sizes((3, 1))
    weight = torch.full_like(count, factor * layer.laplacian_weight).div_(count.clamp(min=1))
    gradients = terms * weight.mul_(root).mul_(root).mul_(amplitude_t)
    gradients[1:].mul_(amplitude_t)
    return gradients
