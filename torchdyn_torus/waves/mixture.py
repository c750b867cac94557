"""The model for sequences of which little is known."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .comb import WaveComb
from .regression import WaveRegression

# The gate's first slope. Bayes' rule would have 1, but both evidences are approximate, and a gate
# that is shut passes no gradient.
SLOPE = 0.3
# The gate's first log odds for the comb, which offset the flattery in the regression's evidence.
BIAS = 0.75


class WaveMixture(nn.Module):
    """Blends a `WaveComb` and a `WaveRegression` by how well each explains the sequence.

    The comb suits a waveform whose period differs between sequences or drifts. The regression suits
    several unrelated frequencies, and signals with no period. Start here if you do not know which
    you have: `share` then tells you.

    Args:
        channels: The regression's number of waves.
        harmonics: The comb's number of harmonics.
        max_frequency: The fastest oscillation that matters, in radians per unit of `t`.
        device, dtype: Those of the parameters.
    """

    def __init__(
        self,
        channels: int = 32,
        harmonics: int = 4,
        *,
        max_frequency: float,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.comb = WaveComb(harmonics, max_frequency=max_frequency, **factory)
        self.regression = WaveRegression(channels, max_frequency=max_frequency, **factory)
        self.log_slope = nn.Parameter(torch.empty((), **factory))
        self.bias = nn.Parameter(torch.empty((), **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start the gate again. The two layers have this method too."""
        nn.init.constant_(self.log_slope, math.log(SLOPE))
        nn.init.constant_(self.bias, BIAS)

    def forward(self, x: Tensor, t: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map x (batch, time, features) to (batch, queries, features), as `WaveRegression` does."""
        comb, regression, share = self._blend(x, t, query, mask)
        return regression + share[..., None, None] * (comb - regression)

    def share(self, x: Tensor, t: Tensor, mask: Tensor | None = None) -> Tensor:
        """The comb's weight in each sequence's output, (batch,), from 0 to 1."""
        return self._blend(x, t, torch.as_tensor(t)[..., :0], mask)[2]

    def _blend(
        self, x: Tensor, t: Tensor, query: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        comb = self.comb.predict(x, t, query, mask)
        regression = self.regression.predict(x, t, query, mask)
        odds = self.log_slope.exp() * (comb.log_evidence - regression.log_evidence) + self.bias
        return comb.values, regression.values, odds.sigmoid().to(self.bias.dtype)
