"""Whether projecting a field onto a fitted torus would help it, and how wide the tube should be."""

from ..errors import NoTorusError
from ..fitting.fit import TorusFit
from .attractor import RADIUS

# Transients and other motion off the torus bias the fitted frequencies, and teach a network rates
# that a projection would overwrite. Past these sizes, in units of the spread, projecting made
# some forecasts worse. Long recordings pin their frequencies regardless, and so are allowed more.
MAX_TRANSIENT = 0.025
MAX_DEPARTURE = {"short": 0.02, "long": 0.1}
# The tube covers this many times the residual, so that noisy first states lie in it, up to a limit.
NOISE_COVER = 1.5
MAX_RADIUS = 0.25


def check_suitable(fit: TorusFit) -> None:
    """Raise a `NoTorusError` if holding a network to this torus could do harm."""
    if fit.transient > MAX_TRANSIENT:
        raise NoTorusError(
            f"The recordings hold transients: they start {fit.transient:.2g} of their spread "
            "further from the torus than they end. Their decay could not be learned; longer "
            "recordings, or more of them, may show it."
        )
    if fit.departure > MAX_DEPARTURE[fit.kind]:
        raise NoTorusError(
            f"The states move off the torus in a predictable way, by {fit.departure:.2g} of their "
            "spread, and a network held to the torus would lose that motion. If it is a transient, "
            "longer recordings, or more of them, may show its decay."
        )


def tube_radius(fit: TorusFit) -> float:
    return min(max(RADIUS, NOISE_COVER * fit.residual), MAX_RADIUS)


def frequency_error(fit: TorusFit) -> float:
    """The greatest relative error of the frequencies."""
    return float((fit.frequency_errors / fit.torus.frequencies).max())
