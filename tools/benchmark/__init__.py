"""Benchmarks of speed, memory and learning. `workloads` imports `peers`, and both import `harness`."""
