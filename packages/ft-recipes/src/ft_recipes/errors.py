"""Errors whose message is all that a user needs."""


class InputError(ValueError):
    """A setting or a file is wrong. The message names the place, the cause and the fix."""


class DoesNotFit(InputError):
    """The run is predicted to need more memory than it may use."""


class RunError(RuntimeError):
    """A run with valid input could not go on. The message names the cause and what to try."""
