"""Reads torchtune's recipe names, configs and overrides. Nothing of torchtune is imported."""
