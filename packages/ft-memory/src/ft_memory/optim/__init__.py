"""Optimizers, and stepping them inside backward."""
