"""The benchmarks, each run as `tools/uv run python -m tools.benchmark.workloads.NAME`."""
