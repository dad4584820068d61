"""Attributes that are learned."""

import numpy as np
import pytest
import torch
from helpers import TINY, model_and_batch, read_json, train_settings

from flashbev_det.core.batch import Detections, Prediction
from flashbev_det.core.classes import ATTRIBUTES
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts.build import build_model
from flashbev_det.settings.ops import Ops
from flashbev_det.training.module import Scores

LEARNED = [*TINY, "model/attributes=learned"]


def test_the_loss_is_the_cross_entropy_at_the_centres_of_boxes_that_have_an_attribute(world):
    model, batch = model_and_batch(world, *LEARNED)
    task, targets, bev = model.tasks["boxes"], batch.targets["boxes"], torch.randn(2, 8, 96, 64)
    logs, terms = task.attributes(bev).log_softmax(1).detach(), []
    for sample, (boxes, attributes) in enumerate(zip(targets["boxes"], targets["attributes"], strict=True)):
        for (x, y, *_), attribute in zip(boxes.tolist(), attributes.tolist(), strict=True):
            if attribute >= 0 and abs(x) < 48 and abs(y) < 32:
                terms.append(-logs[sample, attribute, int(x + 48), int(y + 32)])
    assert 5 < len(terms) < targets["attributes"].numel()
    assert task.losses(bev, targets, Ops())["attribute"].item() == pytest.approx(0.2 * np.mean(terms))


def test_a_right_map_gives_right_attributes_whatever_the_speed(world, tmp_path):
    settings = train_settings(
        *LEARNED, "model.tasks.masks=null", "model.grid.x=[-56,56,224]", "model.grid.y=[-56,56,224]"
    )
    model = build_model(settings.model)
    dataset = build_dataset(open_dataset(world, None), settings.data, model.needs(), "val")
    batch = collate([dataset[sample] for sample in range(len(dataset))])
    boxes, classes, attributes = [batch.targets["boxes"][name] for name in ("boxes", "classes", "attributes")]
    maps = torch.zeros(len(boxes), 8, 224, 224)
    for sample, box in ((attributes >= 0) & (boxes[..., :2].abs() < 56).all(-1)).nonzero():
        x, y = (2 * (boxes[sample, box, :2] + 56)).long()
        maps[sample, attributes[sample, box], x, y] = 1
    maps[:, ATTRIBUTES.index("cycle.with_rider") - 1] += 0.5
    maps[:, ATTRIBUTES.index("cycle.with_rider") - 1 : ATTRIBUTES.index("cycle.without_rider")] += 2
    at_rest = torch.cat([boxes[..., :7], torch.zeros_like(boxes[..., 7:])], -1).nan_to_num()
    found = Detections(at_rest, torch.rand(classes.shape), classes)

    scores = Scores(model, dataset)
    scores.update(batch, Prediction(found, outputs={"attribute_logits": maps}))
    errors = scores.compute(tmp_path)["label_tp_errors"]
    assert errors["car"]["attr_err"] == errors["pedestrian"]["attr_err"] == 0
    written = [box for each in read_json(tmp_path / "results_nusc.json")["results"].values() for box in each]
    assert "vehicle.moving" in {box["attribute_name"] for box in written if box["detection_name"] == "car"}
    assert {
        box["attribute_name"] for box in written if box["detection_name"] in ("barrier", "traffic_cone")
    } == {""}
