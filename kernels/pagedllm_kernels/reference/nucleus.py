"""Where top-p cuts a distribution."""

from torch import Tensor


def nucleus_edge(scores: Tensor, best: Tensor, wanted: Tensor) -> Tensor:
    short = best.exp().cumsum(-1) < wanted
    edge = best.gather(1, short.sum(-1, keepdim=True).clamp(max=best.shape[1] - 1))
    if best.shape[1] < scores.shape[1] and len(rows := short[:, -1].nonzero()[:, 0]):
        wider = scores[rows].topk(min(scores.shape[1], 16 * best.shape[1])).values
        edge[rows] = nucleus_edge(scores[rows], wider, wanted[rows])
    return edge
