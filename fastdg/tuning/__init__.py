"""Many runs, and a choice among them. `searching` finds a model, and `comparing` fills in a grid."""

from fastdg.tuning.comparing import compare
from fastdg.tuning.searching import search

__all__ = ["compare", "search"]
