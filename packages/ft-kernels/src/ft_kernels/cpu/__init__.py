"""Kernels in C for x86-64 CPUs, behind a few lines of Python each. The C is in the package's csrc folder."""
