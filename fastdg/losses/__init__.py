"""The public losses."""

from fastdg.losses.alignment import coral
from fastdg.losses.contrastive import infonce, match_infonce
from fastdg.losses.discrepancy import mmd
from fastdg.losses.distance import match_distance
from fastdg.losses.reversal import grad_reverse
from fastdg.losses.risks import irm_penalty, vrex_penalty
from fastdg.losses.supervised import supcon

__all__ = [
    "coral",
    "grad_reverse",
    "infonce",
    "irm_penalty",
    "match_distance",
    "match_infonce",
    "mmd",
    "supcon",
    "vrex_penalty",
]
