"""A trained model predicts on any rig. The names below are the public interface.

`predictor` runs it on a caller's `inputs`, and `sources` on whole files, datasets and folders.
`tuned` makes it faster on a GPU, and `export` writes it as a file that runs without this project.
"""

from flashbev_det.core.errors import UserError
from flashbev_det.core.result import Box, Result
from flashbev_det.inference.inputs import Camera, Radar
from flashbev_det.inference.predictor import Predictor, Stream

__all__ = ["Box", "Camera", "Predictor", "Radar", "Result", "Stream", "UserError"]
