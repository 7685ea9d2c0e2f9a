"""Classifiers, the backbones that the command line builds them from, and their file format."""

from fastdg.models.classifier import Classifier, Outputs
from fastdg.models.hduva import HDUVA
from fastdg.models.huggingface import text_encoder

__all__ = ["HDUVA", "Classifier", "Outputs", "text_encoder"]
