import numpy as np
import pytest
from helpers import read_json

from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.building import build_dataset
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.inference import Predictor
from flashbev_det.models import tensor_cores


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_eval_and_a_predictor_share_their_convolutions_and_boxes(
    cli, checkpoint, world, tmp_path, monkeypatch, device
):
    """On a CPU, the sparse convolution's plain form stands in for the kernel."""
    shapes = []
    convolve = tensor_cores.sparse_conv

    def noting(rows, sites, weight, *given, **named):
        shapes.append(tuple(weight.shape))
        return convolve(rows, sites, weight, *given, **named)

    monkeypatch.setattr(tensor_cores, "sparse_conv", noting)
    monkeypatch.setattr(tensor_cores, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(tensor_cores, "uses_kernels", lambda *_: True)
    one_sample = "data.batch_size=1", "trainer.limit_val_batches=1", "trainer.devices=1"
    cli("eval", f"checkpoint={checkpoint}", f"trainer.accelerator={device}", *one_sample, "output_dir=out")
    [(token, want)] = [
        each for each in read_json(tmp_path / "out/results_nusc.json")["results"].items() if each[1]
    ]
    want.sort(key=lambda box: -box["detection_score"])
    of_eval = shapes.copy()

    shapes.clear()
    predictor = Predictor(checkpoint, device=device)  # `eval` has turned TF32 off.
    dataset = build_dataset(open_dataset(world, None), predictor.settings, predictor.model.needs(), None)
    sample = dataset.split.keyframes.token.tolist().index(token)
    got = predictor.run(dataset[sample].frame, dataset.ego_from_grid(sample)).boxes
    assert shapes == of_eval != []
    assert [box.name for box in got] == [box["detection_name"] for box in want]
    pose = dataset.split.keyframes.global_from_ego[sample]
    centres = transform(pose, np.array([box.centre for box in got]))
    np.testing.assert_allclose(centres, [box["translation"] for box in want], atol=1e-4)
    np.testing.assert_allclose(
        [box.score for box in got], [box["detection_score"] for box in want], atol=1e-6
    )
