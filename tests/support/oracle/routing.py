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


def _best(scores, count):
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _keep_groups(scores, groups, top_groups):
    grouped = scores.unflatten(-1, (groups, -1))
    group_scores = grouped.gather(-1, _best(grouped, 2)).sum(-1)
    kept = torch.zeros_like(group_scores).scatter(-1, _best(group_scores, top_groups), 1)
    return grouped.masked_fill(kept[..., None] == 0, -math.inf).flatten(-2)


def route(logits, method, top_k, bias=None, groups=1, top_groups=1, scale=1.0):
    """Int32 ids and float64 weights, [T, top_k], best first."""
    logits = logits.double()
    sigmoid = logits.sigmoid()
    scores = logits  # the softmax and the sigmoid keep the order
    if method in ("deepseek_v3", "minimax2"):
        scores = sigmoid if bias is None else sigmoid + bias.double()
        if groups > 1:
            scores = _keep_groups(scores, groups, top_groups)
    ids = _best(scores, top_k)

    chosen = sigmoid.gather(-1, ids)
    if method == "softmax":
        weights = logits.softmax(-1).gather(-1, ids)
    elif method in ("renormalize", "renormalize_naive"):
        weights = logits.gather(-1, ids).softmax(-1)
    elif method in ("deepseek_v3", "minimax2"):
        weights = scale * chosen / (chosen.sum(-1, keepdim=True) + 1e-20)
    elif method == "sigmoid_renormalize":
        weights = chosen / chosen.sum(-1, keepdim=True).clamp_min(1e-20)
    elif method == "topk":
        weights = logits.gather(-1, ids)
    else:
        assert method in ("llama4", "sigmoid", "topk_sigmoid"), method
        weights = chosen
    return ids.int(), weights
