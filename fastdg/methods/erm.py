"""Empirical risk minimisation."""

from fastdg import Method


class ERM(Method, flag="erm"):
    """The objective's loss on all training domains pooled."""
