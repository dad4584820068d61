"""A model is made of branches, stages and tasks. The names below are the public interface."""

from flashbev_det.core.batch import Frame, Prediction
from flashbev_det.core.geometry.mirror import Mirror, mean_map
from flashbev_det.data.sample import Sample
from flashbev_det.data.tables.labels import Labels
from flashbev_det.models.layers import MaskedBatchNorm
from flashbev_det.parts.base import Branch, Stage, Task, WithExtras
from flashbev_det.parts.branches.camera import CameraBranch
from flashbev_det.parts.branches.lidar import DenseLidarBranch, LidarBranch
from flashbev_det.parts.branches.pillars import LidarPillars, RadarPillars
from flashbev_det.parts.branches.radar import RadarBranch
from flashbev_det.parts.branches.simplebev import SimpleBEVPoints
from flashbev_det.parts.model import BEVModel
from flashbev_det.parts.own_decoder import OwnDecoderModel
from flashbev_det.parts.stages.bearing import BearingStage
from flashbev_det.parts.stages.decoder import UNetDecoder
from flashbev_det.parts.stages.join import AddMaps, SimpleBEVJoin
from flashbev_det.parts.stages.temporal import TemporalStage
from flashbev_det.parts.tasks.boxes import AttributeBoxTask, BoxTask
from flashbev_det.parts.tasks.depth import DepthTask, ObjectDepthTask
from flashbev_det.parts.tasks.maps import MapTask
from flashbev_det.parts.tasks.masks import MaskTask, SimpleBEVTask
from flashbev_det.parts.tasks.occupancy import OccupancyTask
from flashbev_det.parts.tasks.velocity import VelocityTask
from flashbev_det.settings.ops import Ops

# The classes that a config, and so a checkpoint, may name as its `_target_`.
BUILT_IN = (
    AddMaps,
    AttributeBoxTask,
    BearingStage,
    BEVModel,
    BoxTask,
    CameraBranch,
    DenseLidarBranch,
    DepthTask,
    LidarBranch,
    LidarPillars,
    MapTask,
    MaskTask,
    ObjectDepthTask,
    OccupancyTask,
    OwnDecoderModel,
    RadarBranch,
    RadarPillars,
    SimpleBEVJoin,
    SimpleBEVPoints,
    SimpleBEVTask,
    TemporalStage,
    UNetDecoder,
    VelocityTask,
)

__all__ = ["Branch", "Frame", "Labels", "MaskedBatchNorm", "Ops", "Prediction", "Sample", "Stage", "Task"]
__all__ += ["AddMaps", "BEVModel", "BoxTask", "CameraBranch", "LidarBranch", "MaskTask", "SimpleBEVTask"]
__all__ += ["AttributeBoxTask", "BearingStage", "DenseLidarBranch", "DepthTask", "RadarBranch"]
__all__ += ["SimpleBEVJoin", "SimpleBEVPoints", "TemporalStage", "UNetDecoder", "VelocityTask", "WithExtras"]
__all__ += ["LidarPillars", "MapTask", "ObjectDepthTask", "OccupancyTask", "RadarPillars"]
__all__ += ["Mirror", "mean_map"]
