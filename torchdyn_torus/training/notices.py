"""What the regulariser tells its user, each thing once."""

import logging
import sys
import warnings
from collections.abc import Sequence

from ..errors import NoTorusWarning, ProjectionWarning
from ..projection.report import Projection


class _Printer(logging.Handler):
    """Prints the few lines of the log, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            print(self.format(record), file=sys.stderr)


LOG = logging.getLogger("torchdyn_torus")
LOG.setLevel(logging.INFO)
LOG.addHandler(_Printer())

IMPOSED = (
    "torchdyn-torus imposes attraction to the torus at a rate of {rate:.3g}, which the data does "
    "not show, since the field is a plain network. Pass rate=0 to refine it on the data instead."
)
REFINED = "torchdyn-torus refines the field on the data and imposes no attraction, since {reason}."
HOLDING = (
    "TorusRegularizer has projected the latent field onto a torus of the data, and holds that "
    "field fixed. The encoder and the decoder train on."
)


class Notices:
    """Remembers what was said in one run."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def inform(self, template: str, **values: object) -> None:
        if self._is_new(template):
            LOG.info(template.format(**values))

    def complain(self, report: Projection, step: int | None) -> None:
        """Warn of the first failure, and of the first weak attraction."""
        if report.complaint and self._is_new("failure" if report.failure else "weakness"):
            when = "" if step is None else f"At step {step}: "
            warnings.warn(when + report.complaint, ProjectionWarning, stacklevel=2)

    def stand_down(self, reason: str) -> None:
        if self._is_new("standing down"):
            message = f"torchdyn-torus stands down, and leaves the model as it trains. {reason}"
            warnings.warn(message, NoTorusWarning, stacklevel=2)

    def _is_new(self, topic: str) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new


def rejection(attempts: Sequence[Projection]) -> str:
    """Why the guard kept the trained weights."""
    losses = " and ".join(f"{one.loss:.3g} after a {one.method}" for one in attempts)
    return (
        f"its loss on the training data is {attempts[0].loss_before:.3g}, and would be {losses}. "
        "The data that was passed may not be what the model trains on: check its units of time "
        "and state, its direction in time, that it includes the transients, and that the field "
        "reads no value that is set on it for each batch"
    )
