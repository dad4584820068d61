"""The built-in parts' arguments are declared here, each with its limits and its line for `--help`.

Constructors use these as annotations. They stand apart from the classes, which import torch, so that the
command line can describe and check a model at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, get_args


@dataclass(frozen=True)
class Argument:
    """This is what is known of a constructor's argument without its class.

    Args:
        name: The argument's name. As in `Head.channels`, it can be kept to the classes whose names end so.
        description: One line for `--help`.
        limits: For a whole number or a list of them, the lowest and the highest value.
    """

    name: str
    description: str
    limits: tuple[int, int] | None = None


WIDTH = (1, 2_048)
DENSE_CELLS = 5_000_000

Channels = Annotated[int, Argument("channels", "The width of the features that the parts pass on.", WIDTH)]
GridFrame = Annotated[
    str, Argument("frame", "The grid's frame: the vehicle's (ego), the first camera's (camera), or lidar.")
]
AlsoWithout = Annotated[
    Sequence[str], Argument("also_without", "Each sample is learned a second time without these sensors.")
]
Norm = Annotated[
    Literal["instance", "batch"],
    Argument("norm", "instance normalises each map by itself, as in SimpleBEV; batch is batch norm."),
]

# Cameras
TimmModel = Annotated[
    str, Argument("Encoder.backbone", "A timm model, such as a ResNet, ConvNeXt, EfficientNet, Swin or ViT.")
]
Pretrained = Annotated[bool, Argument("pretrained", "Whether to download the backbone's pretrained weights.")]
NeckChannels = Annotated[int, Argument("neck_channels", "The neck's width.", WIDTH)]
Pyramid = Annotated[bool, Argument("pyramid", "Whether the backbone's coarser map is a second level.")]
Legacy = Annotated[
    bool, Argument("legacy", "Whether to force batch norm on the backbone, as checkpoint format 1 did.")
]
Height = Annotated[
    Literal["sum", "stack"],
    Argument("height", "sum adds each column's voxels; stack mixes them by a convolution, as in SimpleBEV."),
]
Pixels = Annotated[
    Literal["centred", "simplebev"],
    Argument("pixels", "centred reads a map where a voxel projects to; simplebev up to half a pixel away."),
]
Activate = Annotated[bool, Argument("activate", "Whether stack's convolution has its norm and activation.")]
Layers = Annotated[int, Argument("layers", "Layers of cross-attention and a feed-forward network.", (1, 32))]
Heads = Annotated[int, Argument("heads", "Attention heads, which divide the channels among them.", (1, 64))]
SampledPoints = Annotated[
    int, Argument("View.points", "A head's points on a level, dealt out to a column's voxels.", (1, 128))
]
Hidden = Annotated[int, Argument("hidden", "The width of the depth network's own layers.", WIDTH)]
Bins = Annotated[int, Argument("bins", "How many depths the network tells apart.", (2, 1_024))]
DepthRange = Annotated[
    Sequence[float],
    Argument("depth_range", "The first and the last depth, in metres. A voxel beyond them gets no features."),
]

# LiDAR and radar
VoxelPoints = Annotated[int, Argument("Voxelizer.points", "The points of a voxel to average.", (1, 256))]
TrainingVoxels = Annotated[
    int, Argument("training_voxels", "The most voxels in training; those of earlier points stay.", (1, 2**24))
]
Voxels = Annotated[
    int, Argument("Voxelizer.voxels", "A sample's most voxels in evaluation; more get a warning.", (1, 2**24))
]
VoxelWidths = Annotated[
    Sequence[int], Argument("Backbone.widths", "Each stage's width, equal from the fourth on.", WIDTH)
]
Mount = Annotated[
    Sequence[float], Argument("mount", "The LiDAR's rough x, y, z and yaw in degrees, in the grid's frame.")
]
PointChannels = Annotated[int, Argument("point_channels", "The width of a point's features.", (1, 256))]
PillarChannels = Annotated[
    int, Argument("Pillars.point_channels", "The width of a pillar's features, with its count.", (2, 256))
]
Pillars = Annotated[int, Argument("pillars", "How many pillars a cell has along each axis.", (1, 8))]
Intensity = Annotated[
    Sequence[float], Argument("intensity", "The usual value and the spread of the points' intensity or RCS.")
]
PointKind = Annotated[
    str, Argument("kind", "radar keeps a voxel's last point; radar_binary marks a column, lidar a voxel.")
]

# Stages
Widths = Annotated[Sequence[int], Argument("widths", "Each stage's width. A stage halves the map.", WIDTH)]
Blocks = Annotated[int, Argument("blocks", "Residual blocks in a stage.", (0, 32))]
DropPath = Annotated[
    float, Argument("drop_path", "The chance that a training sample skips a residual block.")
]
Frames = Annotated[int, Argument("frames", "How many earlier frames the stage sees.", (1, 16))]
MaxGap = Annotated[float, Argument("max_gap", "The most seconds after which earlier frames still count.")]
Decay = Annotated[float, Argument("decay", "The share of the older memory that stays in each new one.")]
Clip = Annotated[
    int, Argument("clip", "The frames of a training clip. With 1, each sample loads its past.", (1, 1000))
]

# Heads
InChannels = Annotated[int, Argument("in_channels", "The width of the BEV features.", WIDTH)]
HeadChannels = Annotated[int, Argument("Head.channels", "The width of the head's hidden layers.", (1, 256))]
Rows = Annotated[int, Argument("rows", "How many cells of a sample are active.", (2, DENSE_CELLS))]
ScoreThreshold = Annotated[float, Argument("score_threshold", "What a box's score must exceed.")]
NmsThreshold = Annotated[
    float, Argument("nms_threshold", "The IoU above which a box suppresses a weaker one of its class group.")
]
PeakWindow = Annotated[
    int, Argument("peak_window", "A candidate is its class's best within so many cells across.", (1, 99))
]
MinDistance = Annotated[
    float | Mapping[str, float] | None,
    Argument("min_distance", "The metres within which a box yields to a better one: a number, or by class."),
]
EqualShares = Annotated[
    bool, Argument("equal_shares", "Whether a class group may fill only its share of a sample's 500 boxes.")
]
VelocityWeight = Annotated[
    float, Argument("velocity_weight", "The weight of the velocity's error against the rest of a box's.")
]
VelocityBeta = Annotated[
    float, Argument("velocity_beta", "Below this error in m/s, the velocity's loss is quadratic (smooth L1).")
]
IouWeight = Annotated[float, Argument("iou_weight", "The weight of the IoU loss against a box's L1 loss.")]
IouPower = Annotated[
    float, Argument("iou_power", "A box's score is the root of its heat times its IoU to this power.")
]

# Tasks
Weight = Annotated[float, Argument("weight", "The weight of the task's loss against the heat maps' loss.")]
BoxWeight = Annotated[float, Argument("box_weight", "The box loss's weight against the heat maps' loss.")]
AttributeWeight = Annotated[
    float, Argument("attribute_weight", "The weight of the attributes' loss against the heat maps' loss.")
]
LidarLabels = Annotated[
    bool, Argument("lidar_labels", "Whether, as in VoxelNeXt, a box needs a point and a centre in the grid.")
]
MaskClasses = Annotated[
    Sequence[str],
    Argument("Task.classes", "The masks: vehicle, or any name that data.classes takes."),
]
MapMasks = Annotated[
    Sequence[str],
    Argument("MapTask.classes", "The masks: layers of the map, or divider for both of its kinds."),
]
DiceWeight = Annotated[
    float, Argument("dice_weight", "The weight of a Dice loss, by which rare classes count like common ones.")
]
Balance = Annotated[
    float, Argument("balance", "A voxel's cross-entropy is weighted by its class's rarity to this power.")
]
OccupancyHidden = Annotated[
    int, Argument("OccupancyTask.hidden", "The width of the head's last layer.", WIDTH)
]
Heights = Annotated[
    tuple[float, float, int], Argument("heights", "The voxels along z: lowest and highest metres, and cells.")
]
VisibleOnly = Annotated[
    bool,
    Argument("visible_only", "Whether only the voxels that a camera sees are learned, as they are scored."),
]

_DECLARED = [
    note for alias in [*globals().values()] for note in get_args(alias) if isinstance(note, Argument)
]
_DECLARED += [
    Argument(f"Grid.{axis}", f"Along {axis}: lowest and highest metres, and cells.") for axis in "xyz"
]


def arguments_of(target: str) -> dict[str, Argument]:
    """Return, by name, the declared arguments that the built-in class `target` may have."""
    found: dict[str, Argument] = {}
    for argument in _DECLARED:
        ending, _, name = argument.name.rpartition(".")
        if target.endswith(ending) and (ending or name not in found):
            found[name] = argument
    return found
