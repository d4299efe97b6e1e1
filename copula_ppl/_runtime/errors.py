"""The package's exception types."""


class FitError(RuntimeError):
    """A fit that produced NaN or could not start."""


class OutOfStepError(RuntimeError):
    """The processes of a mesh are no longer making the same calls."""
