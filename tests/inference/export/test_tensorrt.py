"""Exported graphs stay within TensorRT 10's limits, TensorRT for RTX builds them, and ONNX Runtime agrees.

The tests of the command, of depth and of time build the other kinds of graph.
"""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from exporting import tensorrt_builds
from helpers import TINY, train_settings

from flashbev_det.cli.bench.cases import rig
from flashbev_det.core.batch import Cameras, Frame
from flashbev_det.inference.export.exporter import export_model
from flashbev_det.inference.export.onnx_graph import rewrite_for_tensorrt, write_onnx
from flashbev_det.inference.export.tensorrt import beyond_limits
from flashbev_det.parts.build import build_model
from flashbev_ops.nms import keep_best


def graph(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> graph {text}')
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))


def run(model, **inputs):
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, inputs)


def top_k(dtype="float", size=9000, k=3839, attributes="axis = 1"):
    return f"""({dtype}[2,{size}] x) => ({dtype}[2,{k}] y, int64[2,{k}] i) <int64[1] k = {{{k}}}>
        {{ y, i = TopK<{attributes}>(x, k) }}"""


EQUAL = "(bool[4] a, bool[4] b) => (bool[4] y) { y = Equal(a, b) }"
CLIP = "(int64[9] x) => (int64[9] y) <int64 low = {2}, int64 high = {5}> { y = Clip(x, %s) }"
CUBIC = """(float[1,1,2,2] x) => (float[1,1,4,4] y) <float[4] s = {1,1,2,2}, float[1,1,2,2] w = {1,5,2,9}>
    { n = Neg(%s) y = Resize<mode = "cubic">(n, , s) }"""


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (top_k(), None),
        (top_k(k=5000), "TopK takes 5,000 values, which is more than 3,839"),
        (top_k(attributes="sorted = 0"), "TopK has sorted set to 0"),
        ("(uint8[2,3] x) => (float[2,3] y) { y = Cast<to = 1>(x) }", None),
        ("(uint8[2,3] x) => (int32[2,3] y) { y = Cast<to = 6>(x) }", "Cast works on UINT8"),
        ("(uint8[2,3] x) => (uint8[6] y) <int64[1] s = {6}> { y = Reshape(x, s) }", "Reshape works on UINT8"),
        ("(float[2] x) => (double[2] y) { y = Cast<to = 11>(x) }", "Cast works on DOUBLE"),
        (EQUAL, "Equal works on BOOL"),
        (CLIP % "low", "Clip works on INT64"),
        (CUBIC % "x", "Resize has mode set to cubic"),
        ("(int32[2] x) => (int32[2] y) { y = BitwiseNot(x) }", "BitwiseNot is not known to be supported"),
        ("(float[N] x) => (float[N] y) { y = Neg(x) }", "Neg has a tensor of unknown size"),
        ("(float[65536,32768] x) => (float[65536,32768] y) { y = Neg(x) }", "Neg has a tensor of 2^31"),
        (
            "(float[1,1,1,1,1,1,1,1,1] x) => (int64[9] y) { y = Shape(x) }",
            "Shape has a tensor of more than 8",
        ),
        ("(float[2] x, int64[1] a) => (float[1] y) { y = ReduceSum(x, a) }", "ReduceSum has axes or a count"),
        (
            "(float[1,1,2,2,2] x, float[1,2,2,2,3] g) => (float[1,1,2,2,2] y) { y = GridSample(x, g) }",
            "GridSample is not 2D",
        ),
        (
            '(float[2] x, int64[2,1] i) => (float[2] y) { y = ScatterND<reduction = "add">(x, i, x) }',
            "ScatterND has reduction set to add",
        ),
    ],
)
def test_the_check_finds_what_the_documentation_rules_out(text, fault):
    assert [found[: len(fault or "")] for found in beyond_limits(graph(text))] == ([fault] if fault else [])


def assert_rewritten_alike(text, **inputs):
    model = graph(text)
    want = run(model, **inputs)
    assert beyond_limits(model)
    rewrite_for_tensorrt(model)
    assert beyond_limits(model) == []
    np.testing.assert_equal(run(model, **inputs), want)


@pytest.mark.parametrize("k", [3840, 5000, 9000])
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_a_large_top_k_is_taken_in_rounds_with_the_same_ties(dtype, largest, k):
    values = np.random.default_rng(k).integers(-50, 50, (2, 9000)).astype(dtype.replace("float", "float32"))
    ends = (-np.inf, np.inf) if dtype == "float" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values[1, ::3], values[1, 1::3] = ends
    assert_rewritten_alike(top_k(dtype, k=k, attributes=f"axis = -1, largest = {largest}"), x=values)


def test_tensorrt_builds_a_large_top_k_only_once_it_is_rewritten():
    model = graph(top_k(k=5000))
    assert not tensorrt_builds(ir.to_proto(model).SerializeToString())
    rewrite_for_tensorrt(model)
    assert tensorrt_builds(ir.to_proto(model).SerializeToString())


def test_the_other_rewrites_keep_their_results():
    assert_rewritten_alike(EQUAL, a=np.array([0, 0, 1, 1], bool), b=np.array([0, 1, 0, 1], bool))
    for bounds in ("low", "low, high", ", high"):
        assert_rewritten_alike(CLIP % bounds, x=np.arange(9))
    assert_rewritten_alike(CUBIC % "w", x=np.zeros((1, 1, 2, 2), np.float32))


@pytest.mark.parametrize(
    ("overrides", "fixed_rig"),
    [
        ("model/view=sampling model.head.rows=5000", False),
        ("model/view=cross_attention model/head=centerpoint model.encoder.pyramid=true", False),
        ("model/view=cross_attention model.tasks.boxes=null model.encoder.backbone=test_vit3", True),
    ],
)
def test_a_model_is_within_the_limits_and_finds_the_same_boxes(tmp_path, monkeypatch, overrides, fixed_rig):
    # The exporter's time grows with the operators, so what only repeats them is cut short.
    monkeypatch.setattr("flashbev_det.models.heads.center.MAX_BOXES", 24)
    short = ["model.decoder.widths=[8]", *["model.view.layers=1"] * ("attention" in overrides)]
    settings = train_settings(*TINY, *overrides.split(), *short, "model.head.score_threshold=0.01")
    model, path = build_model(settings.model, pretrained=False), tmp_path / "model.onnx"
    images, projections = (
        torch.randint(256, (1, 6, 3, 32, 64)).byte(),
        torch.tensor(rig(6, 32, 64)[None]).float(),
    )
    example, second = [Frame(Cameras(images[:, n : n + 2], projections[:, n : n + 2])) for n in (0, 3)]
    difference = export_model(model, "onnx", path, example, second, fixed_rig).difference
    assert beyond_limits(ir.load(path)) == []
    assert difference.largest < 2e-3 and difference.unmatched == 0
    assert (difference.boxes > 30) == (model.box_head is not None)
    assert tensorrt_builds(path.read_bytes())


def test_a_part_of_ones_own_beyond_the_limits_is_exported_with_a_warning(tmp_path, caplog):
    module, maps = torch.nn.Upsample(scale_factor=2, mode="bicubic").eval(), torch.randn(1, 1, 4, 4)
    [got] = write_onnx(module, {"maps": maps}, ["larger"], tmp_path / "model.onnx")(maps)
    torch.testing.assert_close(got, module(maps))
    assert "TensorRT may refuse this graph" in caplog.text and "Resize has mode set to cubic" in caplog.text


class Suppression(torch.nn.Module):
    def forward(self, boxes, valid, labels):
        return keep_best(boxes, valid, labels.float(), labels, 0.2, 83, "tensorized")[2]


def test_the_nms_is_greedy_however_long_a_chain_is(tmp_path):
    """The boxes lie in a row and are 1.8 m long, so their IoU exceeds 0.2 within 1.2 m of each other."""
    chain = torch.arange(300.0)  # Each box's fate depends on all those before it.
    crowd = torch.randint(400, (300,)) / 2
    places = torch.stack([chain, chain, 3 * chain, 0 * chain, crowd, crowd])
    valid = torch.ones(6, 300, dtype=torch.bool)
    valid[1, 0], valid[4], valid[5] = False, torch.rand(300) < 0.8, False
    boxes = torch.tensor([0, 0, 0, 1.8, 1, 1, 0, 0, 0]).repeat(2, 3, 300, 1)
    labels = torch.arange(300).int().repeat(2, 3, 1)
    path = tmp_path / "model.onnx"
    example = {"boxes": boxes, "valid": valid.view(2, 3, 300), "labels": labels}
    suppress = write_onnx(Suppression().eval(), example, ["kept"], path)

    boxes[..., 0] = places.view(2, 3, 300)
    [got] = suppress(*example.values())
    for own, row, flags in zip(got.view(6, 83).tolist(), places.tolist(), valid, strict=True):
        want = []
        for box in flags.nonzero()[:, 0].tolist():
            if all(abs(row[box] - row[earlier]) > 1.2 for earlier in want):
                want.append(box)
        assert own == [*want, *[-1] * 83][:83]
