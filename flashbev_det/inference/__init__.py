"""Prediction on any rig. The names below are the public interface."""

from flashbev_det.core.errors import UserError
from flashbev_det.core.result import Box, Result
from flashbev_det.inference.inputs import Camera, Radar
from flashbev_det.inference.predictor import Predictor
from flashbev_det.inference.stream import Stream

__all__ = ["Box", "Camera", "Predictor", "Radar", "Result", "Stream", "UserError"]
