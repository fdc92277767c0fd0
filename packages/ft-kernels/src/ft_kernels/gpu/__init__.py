"""Triton kernels. They have never run on a GPU: the tests interpret them, and compile them for two cards."""
