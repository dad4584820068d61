"""The tuned mode of any model."""

import math

import torch.nn.functional as F
from torch import Tensor

from flashbev_det.deploy.cloud import CloudGraph
from flashbev_det.deploy.frame import FrameGraph
from flashbev_det.geometry.batch import Frame, Prediction
from flashbev_det.models.ops import Ops
from flashbev_det.parts import BEVModel
from flashbev_det.settings.ops import GRAPH_ONLY

_RADAR_ROOM = 4096  # Six sweeps of nuScenes' five radars have at most 3,750 points.


class Tuned:
    """Call it as `BEVModel.forward`, without the ops. It keeps one graph for each number of cameras."""

    def __init__(self, model: BEVModel, ops: Ops, mode: bool | str = True) -> None:
        """`mode` is the value of `tuned=`."""
        self.model, self.ops, self.compiled = model, ops, mode != GRAPH_ONLY
        self.graphs: dict[int, CloudGraph | FrameGraph] = {}
        self.radar_room = _RADAR_ROOM

    def __call__(self, frame: Frame) -> Prediction:
        for earlier in frame.past:  # The graph holds one frame, with the memory as its input and output.
            frame = frame._replace(memory=self(earlier._replace(memory=frame.memory)).memory, past=())
        frame = self.model.completed(frame)
        if frame.radar is not None:
            frame = frame._replace(radar=self._padded(frame.radar))
        cameras = 0 if frame.cameras is None else frame.cameras.images.shape[1]
        if cameras not in self.graphs:
            kind = FrameGraph if frame.lidar is None else CloudGraph
            self.graphs[cameras] = kind(self.model, self.ops, self.compiled)
        return self.graphs[cameras](frame)

    def _padded(self, points: Tensor) -> Tensor:
        """A graph takes a fixed number of radar points. More than that need new graphs, with more room."""
        if points.shape[1] > self.radar_room:
            self.radar_room, self.graphs = 2 * points.shape[1], {}
        return F.pad(points, (0, 0, 0, self.radar_room - points.shape[1]), value=math.nan)
