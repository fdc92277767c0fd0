"""The ft command."""

__all__: list[str] = []
