"""Predicting a run's memory, and choosing the fastest mechanics that fit."""
