"""Prediction on any rig. The names below are the public interface."""

from flashbev_det.errors import UserError
from flashbev_det.inference.camera import Camera
from flashbev_det.inference.predictor import Predictor
from flashbev_det.inference.radar import Radar
from flashbev_det.inference.result import Box, Result
from flashbev_det.inference.stream import Stream

__all__ = ["Box", "Camera", "Predictor", "Radar", "Result", "Stream", "UserError"]
