"""A saved run's model as one file that runs without fastdg."""

from fastdg.experiment.export.exporting import Checked, export
from fastdg.experiment.export.formats import FORMATS

__all__ = ["FORMATS", "Checked", "export"]
