"""The predictor: loading, answering and export."""

import fastdg.learners  # noqa: F401  A stored model may hold a module that only its learner can build.
from fastdg.predicting.predictor import Predictor, load

__all__ = ["Predictor", "load"]
