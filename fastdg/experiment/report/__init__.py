"""`report.html`: one page for a run, with no script and nothing to fetch."""

from fastdg.experiment.report.page import render, written

__all__ = ["render", "written"]
