"""Top-k routing. Ties go to the lower index."""

import math

import torch

ROUTING_METHODS = (
    "softmax",
    "renormalize",
    "deepseek_v3",
    "llama4",
    "renormalize_naive",
    "topk",
    "sigmoid_renormalize",
    "minimax2",
    "sigmoid",
    "topk_sigmoid",
)

_SCORES = {
    **dict.fromkeys(ROUTING_METHODS, torch.sigmoid),
    **dict.fromkeys(("softmax", "renormalize", "renormalize_naive"), lambda x: x.softmax(-1)),
    "topk": lambda x: x,
    "sqrtsoftplus": lambda x: torch.nn.functional.softplus(x).sqrt(),
}


def _best(scores, count):
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _keep_groups(scores, groups, top_groups, rated_by):
    grouped = scores.unflatten(-1, (groups, -1))
    group_scores = grouped.gather(-1, _best(grouped, rated_by)).sum(-1)
    kept = torch.zeros_like(group_scores).scatter(-1, _best(group_scores, top_groups), 1)
    return grouped.masked_fill(kept[..., None] == 0, -math.inf).flatten(-2)


def route(logits, method, top_k, bias=None, groups=1, top_groups=1, scale=1.0):
    """Int32 ids and float64 weights, [T, top_k], best first."""
    logits = logits.double()
    scores = _SCORES[method](logits)
    biased = bias is not None or method in ("deepseek_v3", "minimax2")
    ranked = scores if biased else logits  # every score keeps the order of the logits
    if bias is not None:
        ranked = ranked + bias.double()
    if groups > 1:
        ranked = _keep_groups(ranked, groups, top_groups, rated_by=2 if biased else 1)
    ids = _best(ranked, top_k)

    weights = scores.gather(-1, ids)
    if method in ("renormalize", "renormalize_naive"):
        weights = logits.gather(-1, ids).softmax(-1)
    elif method in ("deepseek_v3", "minimax2", "sqrtsoftplus"):
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    elif method == "sigmoid_renormalize":
        weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-20)
    return ids.int(), scale * weights
