"""The imported VoxelNeXt against values from the published code."""

import hashlib

import numpy as np
import pytest
import torch
from helpers import read_json, run_cli
from torch.nn.utils.rnn import pad_sequence

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.core.batch import Batch, Frame
from flashbev_det.core.classes import ATTRIBUTES, NUSCENES
from flashbev_det.core.geometry.frames import affine, rotation_matrices
from flashbev_det.data.tables.clouds import read_cloud
from flashbev_det.data.tables.index import Scans
from flashbev_det.evaluation.submission import Submission, to_world, write_submission
from flashbev_det.models.heads.targets import nearest_cell_targets
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_ops.sparse.sites import site_keys

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def spec(shared):
    return read_json(shared / "reference/voxelnext.json")


@pytest.fixture(scope="module")
def imported(seeded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("voxelnext")
    torch.save({**seeded("voxelnext"), "epoch": 20, "version": "pcdet"}, folder / "model.pth")
    run_cli("convert", f"source={folder}/model.pth", "model=voxelnext", f"output_dir={folder}")
    return read_checkpoint(folder / "checkpoints/last.ckpt")


def clouds(name, shared, spec, recipe):
    if name == "synthetic":
        return [recipe.make_cloud(each, spec["seed"]) for each in "ab"]
    folder = shared / "nuscenes/keyframes/samples/LIDAR_TOP"
    assert hashlib.sha256((folder / spec["lidar_file"]).read_bytes()).hexdigest() == spec["lidar_sha256"]
    times, poses = np.array([1e6 * spec["sweep_time_lag"], 0]), np.stack([np.eye(4), spec["sweep_transform"]])
    files = np.array([spec["lidar_file"].encode()] * 2)
    return [read_cloud(folder, Scans(files, np.ones(2, int), times, poses, np.empty((2, 0), int)))]


class Run:
    """One case through the model, with every stage's rows in the reference's order."""

    @torch.no_grad()
    def __init__(self, model, points, golden, ops):
        self.model, self.golden, self.stages = model, golden, {}
        lidar, frame = model.branches["lidar"], Frame(lidar=points)
        backbone, head = lidar.backbone, model.box_head
        named = {f"conv{number}": stage for number, stage in enumerate(backbone.stages, 1)}
        for name, module in {"voxel": lidar.voxels, **named, "conv_out": backbone}.items():
            module.register_forward_hook(lambda _, __, output, name=name: self.record(name, *output))
        backbone.out.register_forward_pre_hook(lambda _, inputs: self.record("merged", *inputs[:2]))
        self.detections = [field.cpu() for field in model(frame, ops).detections]

        rows, self.sites = self.stages["conv_out"][0], self.sites_of_last
        mixed = head.mix(rows, self.sites, ops)
        self.record("shared_conv", mixed, self.sites)
        logits = head.heat.infer(mixed[None], None, ops.backend("branches"))[0, 0].split(NUSCENES.sizes, -1)
        codes = head.box.infer(mixed[None], None, ops.backend("branches"))[0]
        self.record(
            "head",
            torch.cat([each for pair in zip(codes, logits, strict=True) for each in pair], 1),
            self.sites,
        )

        boxes = torch.from_numpy(golden["gt_boxes"]).to(points.device)
        self.labels = {"boxes": boxes[..., :9], "classes": boxes[..., 9].long() - 1}
        self.losses = model.losses(Batch(frame, None, {"boxes": self.labels}), ops)

    def record(self, name, rows, sites):
        order = site_keys(sites.indices[:, 0], sites.indices[:, 1:], sites.shape).argsort()
        self.stages[name], self.sites_of_last = (rows[order], sites.indices[order].cpu().numpy()), sites


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, *setup), marks=[pytest.mark.gpu] if "cuda" in setup else [])
        for name in ("synthetic", "real")
        for setup in (("cpu", "fused"), ("cuda", "fused"), ("cuda", "spconv"), ("cuda", "tensorized"))
    ],
    ids="-".join,
)
def run(request, shared, spec, recipe, imported):
    name, device, backend = request.param
    if backend == "spconv":
        pytest.importorskip("spconv")
    torch.backends.cuda.matmul.allow_tf32 = False
    case, points = spec["cases"][name], clouds(name, shared, spec, recipe)
    assert (
        recipe.checksum({str(sample): cloud for sample, cloud in enumerate(points)}) == case["points_crc32"]
    )
    batch = pad_sequence(list(map(torch.from_numpy, points)), True, np.nan).to(device)
    golden = np.load(shared / f"reference/voxelnext_{name}.npz")
    return case, Run(
        imported.model().to(device).eval(),
        batch,
        golden,
        TENSORIZED if backend == "tensorized" else Ops(sparse_conv=backend),
    )


def test_voxelnext_stages(run, recipe):
    case, run = run
    assert set(run.stages) == set(case["rows"])
    for name, (rows, indices) in run.stages.items():
        assert (len(rows), recipe.checksum({"i": indices})) == (
            case["rows"][name],
            case["indices_crc32"][name],
        )
        got, want = rows[:: case["row_step"][name]].cpu(), run.golden[f"{name}_features"]
        np.testing.assert_allclose(got, want, atol=5e-5, rtol=0, err_msg=name)


def test_voxelnext_boxes_and_submission(run, spec, tmp_path):
    _, run = run
    golden, used = run.golden, run.detections[2] >= 0
    sample, (boxes, scores, classes) = (
        used.nonzero()[:, 0].numpy(),
        [field[used].numpy() for field in run.detections],
    )
    # Nearly equal scores may swap places.
    places = np.column_stack([boxes[:, :3], 1e3 * (classes + 1), 1e5 * sample])
    wanted = np.column_stack(
        [golden["boxes"][:, :3], 1e3 * golden["labels"].astype(int), 1e5 * golden["box_sample"].astype(int)]
    )
    match = np.abs(wanted[:, None] - places).max(-1).argmin(1)
    assert sorted(match) == list(range(len(boxes)))
    np.testing.assert_array_equal(places[match, 3:], wanted[:, 3:])
    np.testing.assert_allclose(boxes[match], golden["boxes"], atol=2e-4, rtol=0)
    np.testing.assert_allclose(scores[match], golden["scores"], atol=1e-5, rtol=0)
    if "submission_translation" not in golden:
        return

    global_from_ego, ego_from_lidar = [
        affine(rotation_matrices(spec[name]["rotation"]), spec[name]["translation"])
        for name in ("ego_to_global", "lidar_to_ego")
    ]
    match = match[:: spec["submission_step"]]
    world = to_world(
        sample[match], boxes[match], scores[match], classes[match], (global_from_ego @ ego_from_lidar)[None]
    )
    write_submission(tmp_path / "results.json", Submission(np.zeros(1, int), world, {}), np.array(["one"]))
    written = read_json(tmp_path / "results.json")["results"]["one"]
    for field in ("translation", "size", "velocity", "rotation"):
        got, want = np.array([box[field] for box in written]), golden[f"submission_{field}"]
        sign = np.sign((got * want).sum(1, keepdims=True)) if field == "rotation" else 1
        np.testing.assert_allclose(sign * got, want, atol=2e-4, rtol=0, err_msg=field)
    for box, want in zip(written, golden["submission_attribute_name"], strict=True):
        assert box["attribute_name"] == ("" if box["detection_name"] in ("barrier", "traffic_cone") else want)


def test_voxelnext_targets_and_losses(run):
    case, run = run
    golden, indices = run.golden, run.sites.indices
    targets = nearest_cell_targets(
        *run.labels.values(), indices[:, 0], indices[:, [2, 1]].long(), run.model.box_head.grid, 10
    )
    np.testing.assert_allclose(targets.heat[0].cpu(), golden["target_heatmap"], atol=1e-4, rtol=0)
    places, classes, codes = [
        field[0].unflatten(0, run.labels["classes"].shape).cpu().numpy() for field in targets[1:4]
    ]
    groups = np.repeat(np.arange(6), NUSCENES.sizes)
    for group, sample in np.ndindex(golden["target_mask"].shape[:2]):
        own, slots = (
            (classes[sample] >= 0) & (groups[classes[sample]] == group),
            golden["target_mask"][group, sample] > 0,
        )
        first_row = (indices[:, 0] < sample).sum().item()
        np.testing.assert_array_equal(
            places[sample, own] - first_row, golden["target_row"][group, sample, slots]
        )
        np.testing.assert_allclose(
            codes[sample, own], golden["target_code"][group, sample, slots], atol=1e-4, rtol=0
        )

    want = [sum(case["losses"][f"{kind}_loss_head_{group}"] for group in range(6)) for kind in ("hm", "loc")]
    got = [loss.item() for loss in run.losses.values()]
    assert [*got, sum(got)] == pytest.approx([*want, case["losses"]["rpn_loss"]], abs=1e-4)


def test_voxelnext_attributes(spec):
    assert tuple(spec["classes"]) == NUSCENES.names
    for speed, by_class in spec["attribute_by_speed"].items():
        boxes = np.tile([0, 0, 0, 1, 1, 1, 0, float(speed), 0], (10, 1))
        world = to_world(np.zeros(10, int), boxes, np.ones(10), np.arange(10), np.eye(4)[None])
        got = {
            name: ATTRIBUTES[attribute]
            for name, attribute in zip(NUSCENES.names, world.attribute, strict=True)
        }
        assert got == by_class | {"barrier": "", "traffic_cone": ""}  # The metric ignores these two's.
