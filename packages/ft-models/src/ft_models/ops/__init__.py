"""The arithmetic of the layers, as functions of tensors: attention, norm, activation, RoPE and experts."""
