"""Choosing each request's next token from its logits, all at once and on their device."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ft_models.generation.request import Choice, Generation, Request
from ft_models.transfer import send

# Sorting a whole vocabulary is slow, and `top_p` is nearly always reached among so many tokens.
_USUAL_CANDIDATES = 512
# A smaller temperature or `top_p` could round to zero in fp32.
_TINY = 1e-30


def choose(logits: Tensor, generations: Sequence[Generation]) -> list[Choice | None]:
    """For each row of fp32 logits. None where they are not finite, or a constraint allows nothing."""
    requests = [each.request for each in generations]
    log_probs = logits.log_softmax(1)
    permitted = _constrained(log_probs, requests)
    tokens = permitted.argmax(1, keepdim=True)
    largest = permitted.gather(1, tokens)
    groups: dict[bool, list[int]] = {}
    for row, (generation, request) in enumerate(zip(generations, requests, strict=True)):
        if len(generation.ids) < len(request.forced):
            tokens[row] = request.forced[len(generation.ids)]
        elif request.temperature:
            groups.setdefault(request.top_k is not None or (request.top_p or 1) < 1, []).append(row)
    for filtered, rows in groups.items():
        places = send(torch.tensor(rows), logits.device)
        scores = permitted.index_select(0, places).sub_(largest[places])
        tokens[places] = _drawn(scores, [generations[row] for row in rows], filtered)
    listed = max(request.top_log_probs for request in requests)
    top = (log_probs if listed else log_probs[:, :1]).topk(listed)
    figures = torch.cat([largest, log_probs.gather(1, tokens), top.values], 1).tolist()
    ids = torch.cat([tokens, top.indices], 1).tolist()
    return [
        Choice(token, own, list(zip(likeliest, theirs, strict=True))[: request.top_log_probs])
        if math.isfinite(check)
        else None
        for request, (token, *likeliest), (check, own, *theirs) in zip(requests, ids, figures, strict=True)
    ]


def _constrained(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    constraints = {row: request.constraint for row, request in enumerate(requests) if request.constraint}
    logits = logits.clone() if constraints else logits
    for row, constraint in constraints.items():
        allowed = constraint.allowed()[: logits.shape[1]]
        allowed = F.pad(allowed, (0, logits.shape[1] - len(allowed)))
        logits[row].masked_fill_(send(~allowed, logits.device), -torch.inf)
    return logits


def _drawn(scores: Tensor, generations: Sequence[Generation], filtered: bool) -> Tensor:
    """`scores` have their largest at zero, so that no small temperature overflows. One uniform draw picks each."""
    vocabulary, requests = scores.shape[1], [each.request for each in generations]
    settings = [
        [
            max(request.temperature, _TINY),
            each.draws.random(),
            max(request.top_p or 1, _TINY),
            request.top_k or vocabulary,
        ]
        for each, request in zip(generations, requests, strict=True)
    ]
    temperature, draw, top_p, top_k = send(torch.tensor(settings), scores.device).split(1, 1)
    weights = scores.div_(temperature).exp_()
    if not filtered:
        return _picked(weights, draw)
    whole = weights.sum(1, keepdim=True)
    for count in (max(request.top_k or _USUAL_CANDIDATES for request in requests), vocabulary):
        kept, tokens = weights.topk(min(count, vocabulary))
        kept.masked_fill_(torch.arange(kept.shape[1], device=kept.device) >= top_k, 0)
        sums, all_seen = kept.cumsum(1), top_k <= kept.shape[1]
        wanted = top_p * torch.where(all_seen, sums[:, -1:], whole)
        if (all_seen | (sums[:, -1:] >= wanted)).all():
            break
    return tokens.gather(1, _picked(kept.masked_fill_(sums - kept >= wanted, 0), draw))


def _picked(weights: Tensor, draw: Tensor) -> Tensor:
    """The first place at which the running sum passes the draw's share. It never has a weight of zero."""
    sums = weights.cumsum(1)
    total = sums[:, -1:]
    share = torch.minimum(draw * total, total * (1 - 2**-23))
    return torch.searchsorted(sums, share, right=True).clamp_(max=weights.shape[1] - 1)
