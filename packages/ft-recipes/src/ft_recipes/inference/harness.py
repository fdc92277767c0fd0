"""lm-eval's tasks, run on one of ft's models."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lm_eval
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor, nn

import ft_models
from ft_recipes.errors import InputError, did_you_mean
from ft_recipes.paths import user_path

Pair = tuple[list[int], list[int]]
"""A context, and the tokens to score after it."""

_BATCH_TOKENS, _LOGIT_ROWS, _HEAD_ROWS = 1024, 256, 4096
_DEFAULT_NEW_TOKENS = 256


def run_tasks(
    names: Sequence[str],
    task_path: str | None,
    load: Callable[[], nn.Module],
    tokenizer: ft_models.Tokenizer,
    context: int,
    answers_at_once: int,
    **options: Any,
) -> dict[str, dict[str, float]]:
    """Each task's and group's metrics. `load` is called only once the tasks have their data."""
    manager, model = _manager(names, task_path), _Model(load, tokenizer, context, answers_at_once)
    try:
        found = lm_eval.simple_evaluate(
            model, tasks=list(names), task_manager=manager, log_samples=False, **options
        )
    except Exception as error:
        if model.started:
            raise
        raise InputError(
            f"lm-eval cannot prepare {', '.join(names)} ({type(error).__name__}: {error}). "
            "Check the task's file, and that its dataset can be reached."
        ) from error
    return {
        task: {
            key.removesuffix(",none"): float(value)
            for key, value in metrics.items()
            if "," in key and isinstance(value, int | float) and math.isfinite(value)
        }
        for task, metrics in found["results"].items()
    }


def _manager(names: Sequence[str], task_path: str | None) -> Any:
    folder = None if task_path is None else str(user_path(task_path))
    if folder is not None and not user_path(folder).is_dir():
        raise InputError(f"task_path={task_path} is not a folder. Name the folder of the tasks' YAML files.")
    # Listing the thousands of built-in tasks takes seconds.
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            advice = did_you_mean(name, manager.all_tasks, "For one of your own, set task_path.")
            raise InputError(f"tasks: lm-eval has no task {name}. {advice}")
    return manager


class _Model(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        load: Callable[[], nn.Module],
        tokenizer: ft_models.Tokenizer,
        context: int,
        answers_at_once: int,
    ) -> None:
        super().__init__()
        self._load, self._text, self._context = load, tokenizer, context
        self._answers_at_once = answers_at_once
        self._start = list(tokenizer.render_text("a").first_ids)
        self.started = False

    @functools.cached_property
    def _network(self) -> nn.Module:
        self.started = True
        return self._load()

    @property
    def eot_token_id(self) -> int:
        return min(self._text.stop_ids)

    @property
    def prefix_token_id(self) -> int:
        bos = self._text.bos_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self._text.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._text.encode(string)
        needs_start = add_special_tokens is not False and ids[: len(self._start)] != self._start
        return self._start + ids if needs_start else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if add_generation_prompt:
            return self._text.render_prompt(chat_history)
        *earlier, begun = chat_history
        return self._text.render_prompt(earlier) + begun["content"]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._scores([(context, tokens) for _, context, tokens in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._context, 1)
            return sum(score for score, _ in self._scores(list(map(make_disjoint_window, windows))))

        return [total(*request.args) for request in requests]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        engine = ft_models.Engine(self._network, self._text, batch_size=self._answers_at_once)
        return [
            each.text for each in engine.run(self._request(seed, *r.args) for seed, r in enumerate(requests))
        ]

    def _request(self, seed: int, context: str, options: dict[str, Any]) -> ft_models.Request:
        until = options.get("until") or []
        stops = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
        lengths = (options.get(key) for key in ("max_gen_toks", "max_new_tokens", "max_tokens"))
        most = min(int(next(filter(None, lengths), _DEFAULT_NEW_TOKENS)), self._context - 1)
        prompt = self.tok_encode(context)[most - self._context :] or [self.prefix_token_id]
        drawing: dict[str, Any] = {}
        if options.get("do_sample"):
            drawing = {key: options.get(key) or None for key in ("top_k", "top_p")}
            drawing |= {"temperature": options.get("temperature", 1), "seed": seed}
        return ft_models.Request(prompt, most, self._text.stop_ids, stops, **drawing)

    @torch.no_grad()
    def _scores(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would write it."""
        network, scores = self._network, []
        for _, tokens in pairs:
            if len(tokens) > self._context:
                raise InputError(
                    f"An answer has {len(tokens):,} tokens, over {self._context:,}. Raise max_seq_len."
                )
        for batch in _batches(pairs):
            # As in lm-eval's own models, a context that is too long loses its start.
            documents = [(context + tokens)[-self._context - 1 :] for context, tokens in batch]
            lengths = [len(document) - 1 for document in documents]
            counts = [len(tokens) for _, tokens in batch]
            ends = torch.tensor(lengths).cumsum(0).tolist()
            rows = [row for end, count in zip(ends, counts, strict=True) for row in range(end - count, end)]
            ids = [token for document in documents for token in document[:-1]]
            score = functools.partial(
                _token_scores, rows=rows, targets=[t for _, tokens in batch for t in tokens]
            )
            input_ids = torch.tensor(ids, device=next(network.parameters()).device)
            scored = network(input_ids, lengths, ft_models.HeadLoss(score))
            scores += [
                (part[:, 0].sum().item(), bool(part[:, 1].all())) for part in scored.cpu().split(counts)
            ]
        return scores


def _batches(pairs: list[Pair]) -> Iterator[list[Pair]]:
    """In order, so that the choices of one question run together and share its text."""
    batch: list[Pair] = []
    size = 0
    for context, tokens in pairs:
        if batch and size + len(context) + len(tokens) > _BATCH_TOKENS:
            yield batch
            batch, size = [], 0
        batch.append((context, tokens))
        size += len(context) + len(tokens)
    if batch:
        yield batch


def _token_scores(hidden: Tensor, head: ft_models.Head, *, rows: list[int], targets: list[int]) -> Tensor:
    """For each of `rows`: its target's log-probability, and 1 if that is the likeliest token."""
    scores = []
    wanted = torch.tensor(targets, dtype=torch.long, device=hidden.device)
    for states, chosen in zip(hidden[rows].split(_LOGIT_ROWS), wanted.split(_LOGIT_ROWS), strict=True):
        logits = head.logits(states, torch.float32, _HEAD_ROWS)
        chances = logits.log_softmax(1).gather(1, chosen[:, None])[:, 0]
        scores.append(torch.stack([chances, (logits.argmax(1) == chosen).float()], 1))
    return torch.cat(scores)
