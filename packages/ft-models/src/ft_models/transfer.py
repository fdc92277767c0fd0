"""Handing host tensors to a device without waiting for it."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU first waits for all the work in its queue. One from pinned memory joins the queue."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # Without a GPU, the tensors of a trace still claim to be on one.
    return (tensor.pin_memory() if torch.cuda.is_available() else tensor).to(device, non_blocking=True)
