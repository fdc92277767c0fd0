"""Benchmarks, each run as `uv run python -m tools.benchmark.NAME`."""
