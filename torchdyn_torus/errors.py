"""What the package raises and warns."""


class NoTorusError(ValueError):
    """No torus describes the data, or no field on this state can hold the one that does."""


class NoTorusWarning(UserWarning):
    """The regulariser stood down, and leaves training exactly as it would have been."""


class ProjectionWarning(UserWarning):
    """A network could not be made to hold the torus, or holds it but attracts only weakly."""


class SolverWarning(UserWarning):
    """The network holds the torus, but the NeuralODE's own solver would lose phase on it."""
