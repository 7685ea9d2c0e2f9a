"""MatchDG (Mahajan, Tople and Sharma, arXiv 2006.07500)."""

from fastdg.methods.matchdg.method import MatchDG

__all__ = ["MatchDG"]
