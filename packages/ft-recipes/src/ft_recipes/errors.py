"""Errors whose message is all that a user needs."""

from ft_recipes.credentials import masked_text


class _Message(Exception):
    def __str__(self) -> str:
        # A message quotes the setting that is wrong, which may be an address with a password.
        return masked_text(super().__str__())


class InputError(_Message, ValueError):
    """A setting or a file is wrong. The message names the place, the cause and the fix."""


class DoesNotFit(InputError):
    """The run is predicted to need more memory than it may use."""


class RunError(_Message, RuntimeError):
    """A run with valid input could not go on. The message names the cause and what to try."""
