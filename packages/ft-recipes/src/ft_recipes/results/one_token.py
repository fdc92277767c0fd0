"""Using every thread for a single token's fp32 products, which MKL runs on one thread on some CPUs."""

import math
from types import MethodType

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def spread_over_threads(model: nn.Module) -> None:
    """Run each plain linear layer as a batch of runs of its rows. For inference: the weights must stay put."""
    threads = torch.get_num_threads()
    for layer in model.modules():
        if threads > 1 and type(layer) is nn.Linear and layer.out_features % threads == 0:
            runs = layer.weight.detach().unflatten(0, (threads, -1)).mT
            vars(layer).update(runs=runs, forward=MethodType(_forward, layer))


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if math.prod(input.shape[:-1]) != 1:
        return F.linear(input, layer.weight, layer.bias)
    runs: Tensor = vars(layer)["runs"]
    output = torch.bmm(input.reshape(1, 1, -1).expand(len(runs), 1, -1), runs).view(*input.shape[:-1], -1)
    return output if layer.bias is None else output + layer.bias
