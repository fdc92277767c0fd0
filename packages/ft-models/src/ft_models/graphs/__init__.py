"""Running training passes as CUDA graphs."""
