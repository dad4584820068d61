"""The tuned mode of any model."""

from flashbev_det.deploy.cloud import CloudGraph
from flashbev_det.deploy.frame import FrameGraph
from flashbev_det.geometry.batch import Frame, Prediction
from flashbev_det.models.ops import Ops
from flashbev_det.parts import BEVModel


class Tuned:
    """Call it as `BEVModel.forward`, without the ops. It keeps one graph for each number of cameras."""

    def __init__(self, model: BEVModel, ops: Ops) -> None:
        self.model, self.ops = model, ops
        self.graphs: dict[int, CloudGraph | FrameGraph] = {}

    def __call__(self, frame: Frame) -> Prediction:
        for earlier in frame.past:  # The graph holds one frame, with the memory as its input and output.
            frame = frame._replace(memory=self(earlier._replace(memory=frame.memory)).memory, past=())
        frame = self.model.completed(frame)
        cameras = 0 if frame.cameras is None else frame.cameras.images.shape[1]
        if cameras not in self.graphs:
            self.graphs[cameras] = (FrameGraph if frame.lidar is None else CloudGraph)(self.model, self.ops)
        return self.graphs[cameras](frame)
