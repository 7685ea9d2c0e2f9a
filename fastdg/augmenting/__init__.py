"""Augmenting images: the random views, the one-pass op that renders them, and the module for a user's loop."""

from fastdg.augmenting.module import Augment
from fastdg.augmenting.op import augment

__all__ = ["Augment", "augment"]
