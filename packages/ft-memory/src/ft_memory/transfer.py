"""Handing host tensors to a device without waiting for it."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` through pinned memory. A plain copy would wait for all of a GPU's queued work."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # A memory trace has fake CUDA tensors on a machine with no GPU, where nothing can be pinned.
    return (tensor.pin_memory() if torch.cuda.is_available() else tensor).to(device, non_blocking=True)
