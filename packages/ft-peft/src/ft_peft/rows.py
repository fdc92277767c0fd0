"""Training a few tokens' rows of the embedding and the head, while the rest of both tables stays frozen."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ft_peft.narrowing import round_stochastically
from ft_peft.tables import called_head

# PEFT's name. Despite it, the values replace the table's rows and are not added to them.
ROWS = "token_adapter.trainable_tokens_delta"


class TrainedRows(nn.Module):
    """Stands in for some rows of the table that it is a child of."""

    def __init__(self, ids: Sequence[int], table: Tensor) -> None:
        super().__init__()
        self.ids = list(ids)
        self.bypassed = False
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []
        # fp32 whatever the table is, like the other adapters.
        values = torch.empty((len(ids), table.shape[1]), dtype=torch.float32, device=table.device)
        if not table.is_meta:
            values.copy_(table.detach()[self.ids])
        self.trainable_tokens_delta = nn.Parameter(values)

    def _placed(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return self._ids_on(like.device), self.trainable_tokens_delta.to(like.dtype)

    def _ids_on(self, device: torch.device) -> Tensor:
        return torch.tensor(self.ids).to(device, non_blocking=True)

    def after_embedding(self, embedding: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if self.bypassed:
            return output
        ids, order = self._ids_on(output.device).sort()
        slots = torch.searchsorted(ids, args[0].contiguous()).clamp(max=len(ids) - 1)
        # Every position looks a row up, so the graph, and with it the collectives, never depend on the data.
        own = F.embedding(order[slots], self.trainable_tokens_delta).to(output.dtype)
        # Gemma in transformers scales inside the embedding.
        own = own * torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(own.dtype)
        return torch.where((ids[slots] == args[0])[..., None], own, output)

    def after_head(self, head: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        return logits if self.bypassed else self._in_logits(logits, args[0], getattr(head, "bias", None))

    def _in_logits(self, logits: Tensor, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        ids, rows = self._placed(hidden)
        own = F.linear(hidden, rows, None if bias is None else bias[ids].to(hidden.dtype))
        return logits.index_copy(-1, ids, own.to(logits.dtype))

    def before_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a model that hands its head's weight to a `loss_fn`, without calling the head."""
        if self.bypassed:
            return None
        if len(args) > 2:
            return (*args[:2], functools.partial(self._loss, args[2]), *args[3:]), kwargs
        return args, {**kwargs, "loss_fn": functools.partial(self._loss, kwargs.get("loss_fn"))}

    def _loss(
        self, loss_fn: Callable[..., Any] | None, hidden: Tensor, weight: Tensor | None, **head: Any
    ) -> Any:
        if weight is None:  # These are logits, so the head was called.
            return hidden if loss_fn is None else loss_fn(hidden, None, **head)
        if loss_fn is None:
            logits = self._in_logits(hidden @ weight.to(hidden.dtype).T, hidden)
            return (logits / cap).tanh() * cap if (cap := head.get("softcap")) else logits
        if "head_rows" in inspect.signature(loss_fn).parameters:
            return loss_fn(hidden, weight, head_rows=self._placed(hidden), **head)
        # Right for any function, at the price of a copy of the table and of its gradient.
        return loss_fn(hidden, weight.to(hidden.dtype).index_copy(0, *self._placed(hidden)), **head)


def train_rows(model: Any, ids: Sequence[int]) -> None:
    """Make these tokens' rows of the embedding and of the head trainable, in place. Call it after `add_lora`.

    They start as the tables' own. On the meta device they stay empty: fill them from `initial_rows`.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if trained_rows(model):
        raise ValueError("The model already has trained rows. Merge them first.")
    size = min(len(embedding.weight), len(head.weight))
    if not ids or len(set(ids)) != len(ids) or not all(0 <= index < size for index in ids):
        raise ValueError(f"Expected distinct token ids below {size}, got {list(ids)[:20]}.")
    if type(embedding).forward is not nn.Embedding.forward and not hasattr(embedding, "embed_scale"):
        raise ValueError(
            f"The embedding is a {type(embedding).__name__}, whose rows cannot be trained alone."
        )
    tied = head.weight is embedding.weight
    if not tied and type(head) is not nn.Linear:
        raise ValueError(
            "The head has an adapter or is quantised, so its rows cannot be trained. Leave it out."
        )

    embedding.token_adapter = rows = TrainedRows(ids, embedding.weight)
    rows.hooks.append(embedding.register_forward_hook(rows.after_embedding))
    if not tied:
        head.token_adapter = rows = TrainedRows(ids, head.weight)
    if (called := called_head(model)) is not None:
        rows.hooks.append(called.register_forward_hook(rows.after_head))
    if "loss_fn" in inspect.signature(model.forward).parameters:
        rows.hooks.append(model.register_forward_pre_hook(rows.before_model, with_kwargs=True))


def trained_rows(model: nn.Module) -> dict[str, TrainedRows]:
    """By the path of their table's module."""
    found = ((path, module) for path, module in model.named_modules() if isinstance(module, TrainedRows))
    return {path.rpartition(".")[0]: module for path, module in found}


def initial_rows(model: nn.Module, base: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The trained rows' first values. `base` maps a table's name to its whole value."""
    for path, rows in trained_rows(model).items():
        yield f"{path}.{ROWS}", base(f"{path}.weight")[rows.ids].float()


@torch.no_grad()
def merge_rows(model: nn.Module) -> None:
    for path, rows in trained_rows(model).items():
        table = model.get_parameter(f"{path}.weight")
        table[rows.ids] = round_stochastically(rows.trainable_tokens_delta, table.dtype, f"{path}.weight")
        for hook in rows.hooks:
            hook.remove()
        delattr(model.get_submodule(path), "token_adapter")
