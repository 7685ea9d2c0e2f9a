"""Classifiers, the backbones that the command line builds them from, and their file format."""

from fastdg.models.classifier import Classifier, Outputs
from fastdg.models.hduva import HDUVA

__all__ = ["HDUVA", "Classifier", "Outputs"]
