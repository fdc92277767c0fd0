"""Building a transformers model on the meta device, in the form that ft's techniques expect."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from ft_models.errors import ModelError
from ft_models.foreign.precision import widen_where_needed


class TiedHead(nn.Module):
    """A head with no weight of its own, so that allocating, sharding and saving cannot untie it."""

    def __init__(self, embedding: nn.Module, bias: nn.Parameter | None) -> None:
        super().__init__()
        self._embedding = (embedding,)  # In a tuple, so that it does not become a child.
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:
        return self._embedding[0].weight  # type: ignore[return-value]

    def forward(self, hidden: Tensor) -> Tensor:
        bias: Any = self.bias
        return F.linear(hidden, self.weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))


def empty_network(settings: Any, dtype: torch.dtype, vision: bool) -> Any:
    """The model as transformers builds it, with everything on the meta device."""
    import transformers

    # The causal class of a multimodal model may be its decoder alone, under other names. A result with
    # those would not load into the class that its config.json names.
    whole = vision or is_multimodal(settings.model_type, settings.architectures)
    factory = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
    with torch.device("meta"), _no_hub_kernels():
        return factory.from_config(settings, dtype=dtype, trust_remote_code=False)


def is_multimodal(model_type: str, architectures: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return architectures == [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type, "")]


@contextlib.contextmanager
def _no_hub_kernels() -> Iterator[None]:
    """A few constructors download a kernel and run it."""
    before = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        yield
    finally:
        if before is None:
            del os.environ["USE_HUB_KERNELS"]
        else:
            os.environ["USE_HUB_KERNELS"] = before


def standardise(network: Any) -> None:
    """Change `network` in place, so that every stored tensor is a parameter with rows and every buffer has values."""
    _compute_buffers(network)
    _stored_buffers_to_parameters(network)
    head, embedding = network.get_output_embeddings(), network.get_input_embeddings()
    for path, module in list(network.named_modules()):
        if module is head and type(head) is nn.Linear and head.weight is embedding.weight:
            network.set_submodule(path, TiedHead(embedding, head.bias))
        elif type(module).__name__ == "Conv1D":
            network.set_submodule(path, _as_linear(module))
        elif type(module).__name__ == "FalconLinear":  # It only adds the bias in a step of its own.
            module.__class__ = nn.Linear
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.ndim == 0:
                setattr(module, name, nn.Parameter(parameter.reshape(1), parameter.requires_grad))
    widen_where_needed(network)


def _as_linear(layer: Any) -> nn.Linear:
    """GPT-2's Conv1D is a linear layer whose weight is stored the other way round."""
    linear = nn.Linear(layer.nx, layer.nf, device="meta", dtype=layer.weight.dtype)
    linear.transposed = True  # type: ignore[assignment]
    return linear


def _compute_buffers(network: Any) -> None:
    """Rotary frequencies, masks and scales follow from the config, by the model's own initialisation."""
    computed = []
    for path, module in network.named_modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if name in module._non_persistent_buffers_set:
                blank = torch.nan if buffer.is_floating_point() else 0
                setattr(module, name, torch.full(buffer.shape, blank, dtype=buffer.dtype, device="cpu"))
                computed.append(f"{path}.{name}".lstrip("."))
    if not computed:
        return
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        network.initialize_weights()
    for name in computed:
        buffer = network.get_buffer(name)
        if not isinstance(buffer, FakeTensor) and buffer.isnan().any():
            raise ModelError(f"transformers gives {name} no values in {type(network).__name__}. Upgrade it.")


def _stored_buffers_to_parameters(network: Any) -> None:
    """Make stored buffers, such as a router's bias, frozen parameters, so that they load, shard and save alike."""
    in_fp32 = network._keep_in_fp32_modules_strict or ()
    for path, module in network.named_modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if name not in module._non_persistent_buffers_set:
                wide = buffer.is_floating_point() and any(re.search(key, f"{path}.{name}") for key in in_fp32)
                delattr(module, name)
                values = torch.empty(
                    buffer.shape, dtype=torch.float32 if wide else buffer.dtype, device="meta"
                )
                module.register_parameter(name, nn.Parameter(values, requires_grad=False))
