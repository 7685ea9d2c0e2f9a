"""A run as a value. `reading` reads its data, `recipes` fills in what it leaves out, and a `Job` trains it."""

from fastdg.experiment.experiment import Experiment

__all__ = ["Experiment"]
