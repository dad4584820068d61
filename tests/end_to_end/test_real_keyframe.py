"""The full-size models learn one real keyframe by heart, on the fused ops."""

import numpy as np
import pytest
from helpers import assert_same_scores, devkit_scores, flashbev, read_json

pytestmark = pytest.mark.gpu


def test_learns_a_real_keyframe(shared, tmp_path):
    root = shared / "nuscenes/keyframes"
    settings = [
        "data.augment=false",
        "data.balance=false",
        "data.batch_size=1",
        "data.num_workers=0",
        "model.head.score_threshold=0.1",
        "model.encoder.pretrained=false",
        "trainer.max_steps=400",
        "optimizer.lr=1e-3",
    ]
    log = flashbev("train", tmp_path, "experiment=flashbev_r50", "ops=fused", f"data.root={root}", *settings)
    assert "view_transform: Triton" in log and "nms: Triton" in log
    checkpoint = f"checkpoint={tmp_path}/checkpoints/last.ckpt"
    for ops in ("fused", "tensorized"):
        print(flashbev("eval", tmp_path / ops, checkpoint, "data.split=mini_train", f"ops={ops}"))

    scores = read_json(tmp_path / "fused/metrics.json")
    assert scores["vehicle_iou"] >= 0.8
    scored = [name for name, count in scores["label_counts"].items() if count]
    assert len(scored) >= 4 and min(scores["mean_dist_aps"][name] for name in scored) >= 0.8
    results = tmp_path / "fused/results_nusc.json"
    assert_same_scores(scores, devkit_scores(root, "v1.0-mini", "mini_train", results, tmp_path))

    (fused,), (tensorized,) = (
        read_json(tmp_path / ops / "results_nusc.json")["results"].values() for ops in ("fused", "tensorized")
    )
    assert len(fused) == len(tensorized)
    differences = []
    for box in fused:  # Nearly equal scores may swap places.
        same_class = [other for other in tensorized if other["detection_name"] == box["detection_name"]]
        differences.append(min(np.abs(_numbers(box) - _numbers(other)).max() for other in same_class))
    print(f"{len(fused)} boxes; the op sets differ by at most {max(differences):.1e}")
    assert max(differences) < 1e-3

    assert "mini_val: 1 of 2 scenes" in flashbev("eval", tmp_path / "val", checkpoint)


def _numbers(box):
    return np.hstack([box[key] for key in ("translation", "size", "rotation", "velocity", "detection_score")])


def test_the_fusion_model_learns_a_real_keyframe(shared, tmp_path):
    data = [f"data.root={shared}/nuscenes/keyframes", "data.split=mini_train", "data.augment=false"]
    data += ["data.sweeps=1", "data.num_workers=0", "data.balance=false", "data.batch_size=1"]
    settings = ["model.encoder.pretrained=false", "trainer.max_steps=600", "optimizer.lr=1e-3"]
    log = flashbev("train", tmp_path, "experiment=flashbev_fusion", *data, *settings)
    assert "view_transform: Triton" in log and "sparse_conv: Triton" in log
    scores = read_json(tmp_path / "metrics.json")
    scored = [name for name, count in scores["label_counts"].items() if count]
    assert scores["vehicle_iou"] >= 0.8
    assert len(scored) >= 4 and min(scores["mean_dist_aps"][name] for name in scored) >= 0.8


def test_voxelnext_learns_a_real_keyframe(shared, tmp_path):
    root = shared / "nuscenes/keyframes"
    data = [f"data.root={root}", "data.split=mini_train", "data.augment=false", "data.balance=false"]
    length = ["trainer.max_epochs=null", "trainer.max_steps=450", "trainer.accumulate_grad_batches=1"]
    data += ["data.sweeps=1"]  # It has no history, so more would only repeat it.
    log = flashbev(
        "train", tmp_path, "experiment=voxelnext", *data, *length, "data.num_workers=0", "optimizer.lr=3e-3"
    )
    print(log)
    assert "sparse_conv: Triton" in log and "nms: Triton" in log
    scores = read_json(tmp_path / "metrics.json")
    scored = [name for name, count in scores["label_counts"].items() if count]
    assert len(scored) >= 4 and min(scores["mean_dist_aps"][name] for name in scored) >= 0.8
