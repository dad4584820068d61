"""An ONNX graph is checked against the limits that TensorRT 10 documents. Nothing here runs TensorRT.

They come from the operator support matrix of its ONNX parser, release 10.15, and from its operator reference.
TensorRT for RTX, which builds the graphs in the tests, allows more, such as a GridSample of a volume.
"""

import math
from collections.abc import Iterator

import onnx_ir as ir

MAX_K = 3839  # The reference allows a TopK of 3,840, but the matrix says "less than".
MAX_ELEMENTS = 2**31 - 1
MAX_AXES = 8

_FLOATS = {ir.DataType.FLOAT, ir.DataType.FLOAT16}
_NUMBERS = _FLOATS | {ir.DataType.INT32, ir.DataType.INT64}
_ANY = _NUMBERS | {ir.DataType.BOOL}

# The supported operators of feed-forward networks with static shapes, by the types that they may compute on.
_OPERATORS = [
    (
        _FLOATS,
        """Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Celu Clip Conv ConvTranspose
        Cos Cosh CumSum Einsum Elu Erf Exp Floor Gemm GlobalAveragePool GlobalMaxPool GridSample
        GroupNormalization HardSigmoid HardSwish InstanceNormalization IsInf LayerNormalization LeakyRelu
        Log LogSoftmax LpNormalization LRN MatMul MaxPool Mish PRelu Reciprocal Resize Round Selu Sigmoid
        Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh""",
    ),
    (
        _NUMBERS,
        """Abs Add ArgMax ArgMin DepthToSpace Div Equal Gelu Greater GreaterOrEqual IsNaN Less LessOrEqual
        Max Mean Min Mod Mul Neg Pad Pow Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
        ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu ScatterElements ScatterND Sign
        SpaceToDepth Sub Sum TopK""",
    ),
    (
        _ANY,
        """Cast CastLike Concat Constant ConstantOfShape Expand Flatten Gather GatherElements GatherND
        Identity Reshape Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where""",
    ),
    ({ir.DataType.BOOL}, "And Not Or Xor"),
]
_TYPES = {operator: types for types, operators in _OPERATORS for operator in operators.split()}

# The values that an attribute may have, if it is set.
_ATTRIBUTES: dict[str, dict[str, tuple[object, ...]]] = {
    "BatchNormalization": {"training_mode": (0,)},
    "Resize": {
        "mode": ("nearest", "linear"),
        "coordinate_transformation_mode": ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
        "keep_aspect_ratio_policy": ("stretch",),
        "antialias": (0,),
    },
    "ScatterElements": {"reduction": ("none",)},  # We rely on no reduction here either.
    "ScatterND": {"reduction": ("none",)},
    "TopK": {"sorted": (1,)},
}
_FIRST_OUTPUT_ONLY = ("BatchNormalization", "LayerNormalization", "MaxPool")


def beyond_limits(model: ir.Model) -> list[str]:
    """Return one phrase for each way in which the graph leaves the limits."""
    found = [f"{node.op_type} {fault}" for node in model.graph for fault in _faults(node)]
    return list(dict.fromkeys(found))


def _faults(node: ir.Node) -> Iterator[str]:
    operator = node.op_type
    inputs = [value for value in node.inputs if value is not None]
    if node.domain or operator not in _TYPES:
        yield "is not known to be supported"
        return
    for value in (*inputs, *node.outputs):
        yield from _size_faults(value)

    # An operator's other inputs are indices, sizes or of the same type as its first.
    computed = [*(node.outputs if operator in ("Cast", "Constant", "Where") else ()), *inputs[:1]]
    for value in computed:
        if value.dtype not in _TYPES[operator] and not _converts_a_byte_input(node):
            yield f"works on {value.dtype}"
    for name, allowed in _ATTRIBUTES.get(operator, {}).items():
        if name in node.attributes and node.attributes[name].value not in allowed:
            yield f"has {name} set to {node.attributes[name].value}"

    if operator.endswith("Pool") and set(node.attributes.get_ints("dilations", [1])) != {1}:
        yield "is dilated"
    if operator in _FIRST_OUTPUT_ONLY and any(value.name for value in node.outputs[1:]):
        yield "has more than one output"
    needs_constants = operator.startswith("Reduce") or operator in ("CumSum", "Squeeze", "TopK", "Unsqueeze")
    if needs_constants and any(ir.convenience.get_const_tensor(value) is None for value in inputs[1:]):
        yield "has axes or a count that are not constant"
    if (shape := node.outputs[0].shape) is None or not shape.is_static():
        return
    if operator in ("AveragePool", "MaxPool") and len(shape) not in (4, 5):
        yield "is neither 2D nor 3D"
    if operator == "GridSample" and len(shape) != 4:
        yield "is not 2D"
    if operator == "TopK":
        axis = node.attributes.get_int("axis", -1) % len(shape)
        if (count := shape.numpy()[axis]) > MAX_K:
            yield f"takes {count:,} values, which is more than {MAX_K:,}"
        if axis < len(shape) - 4:
            yield "is not along one of the last four axes"


def _size_faults(value: ir.Value) -> Iterator[str]:
    if value.shape is None or not value.shape.is_static():
        yield "has a tensor of unknown size"
    elif len(value.shape) > MAX_AXES:
        yield f"has a tensor of more than {MAX_AXES} axes"
    elif math.prod(value.shape.numpy()) > MAX_ELEMENTS:
        yield "has a tensor of 2^31 elements or more"


def _converts_a_byte_input(node: ir.Node) -> bool:
    """Return whether the node casts a uint8 input to floats, which is all that may be done with one."""
    source = node.inputs[0] if node.op_type == "Cast" else None
    return (
        source is not None
        and source.dtype == ir.DataType.UINT8
        and source.is_graph_input()
        and node.outputs[0].dtype in _FLOATS
    )
