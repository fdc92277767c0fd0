"""The error for a model that cannot be used as given."""


class ModelError(ValueError):
    """The model's name or files are wrong or unsupported. The message names the cause and the fix."""
