"""Whole tracks mend a detector's boxes."""

import numpy as np
import pytest

from flashbev_det.evaluation.submission import to_world
from flashbev_det.evaluation.tracking.refining import refine_scenes

CAR, TRUCK, PEDESTRIAN = 0, 1, 8


def box(frame, x, y, yaw=0.0, size=(4.5, 1.9, 1.6), label=CAR, score=0.6):
    return [frame, label, score, x, y, 1, *size, yaw, 0, 0]


def refined(rows, frames=20, rate=2, scenes=1, least_score=0.25):
    rows = np.array(sorted(rows)).reshape(-1, 12)
    sample, label = rows[:, :2].astype(int).T
    boxes = to_world(sample, rows[:, 3:], rows[:, 2], label, np.tile(np.eye(4), (frames, 1, 1)))
    scene = np.arange(frames) * scenes // frames
    return refine_scenes(boxes, scene, 1_700_000_000e6 + np.arange(frames) * 1e6 / rate, 3.25, least_score)


def test_a_track_gets_one_class_one_size_one_heading_and_a_steadier_path():
    rng = np.random.default_rng(0)
    rows = [
        box(frame, 3 * frame + noise[0], noise[1], np.pi * (frame % 3 > 0), (4.5 + noise[2], 1.9, 1.6))
        for frame, noise in enumerate(rng.normal(0, 0.3, (20, 3)))
    ]
    rows[4][1] = rows[11][1] = TRUCK
    rows.append(box(7, 21.3, 0.1, size=(6, 2.2, 2.5), label=TRUCK, score=0.3))  # A second guess.
    tracks = refined(rows)
    flat = tracks.boxes.cuboids.flat()
    assert tracks.identities.tolist() == [1] * 20 and set(tracks.boxes.label) == {CAR}
    assert len(np.unique(flat[:, 3:6], axis=0)) == 1 and flat[0, 3] == pytest.approx(4.5, abs=0.15)
    assert np.abs(flat[:, 6]).max() < 1e-6  # Most of its boxes faced backwards.
    truth = np.column_stack([3 * np.arange(20), np.zeros(20)])
    assert np.abs(flat[:, :2] - truth).mean() < 0.6 * np.abs(np.array(rows)[:20, 3:5] - truth).mean()
    np.testing.assert_allclose(flat[:, 7:].mean(0), [6, 0], atol=0.1)


def test_short_gaps_are_filled_and_long_ones_and_strays_are_not_labelled():
    seen = sorted(set(range(30)) - {3, 4, 12, 13, 14, 15})
    tracks = refined([*(box(frame, 2 * frame, 5) for frame in seen), box(9, -20, -20, score=0.9)], 30)
    assert tracks.boxes.sample.tolist() == sorted([*seen, 3, 4]) and set(tracks.identities) == {1}
    np.testing.assert_allclose(tracks.boxes.cuboids.centre[3:5, :2], [[6, 5], [8, 5]], atol=1e-6)


def test_several_smaller_guesses_inside_a_truck_do_not_make_it_a_car():
    rows = [box(frame, 0, 0, size=(9, 2.5, 3), label=TRUCK, score=0.5) for frame in range(20)]
    rows += [box(frame, x, 0, score=0.45) for frame in range(20) for x in (-2.2, 2.2)]
    boxes = refined(rows).boxes
    assert boxes.label.tolist() == [TRUCK] * 20
    np.testing.assert_allclose(boxes.cuboids.flat()[:, [0, 3]], [[0, 9]] * 20, atol=1e-6)


def test_faint_boxes_around_a_track_neither_sink_it_nor_become_labels():
    scores = [0.05] * 10 + [0.6, 0.6, 0.6, 0.1, 0.6, 0.6, 0.6, 0.6] + [0.05] * 12
    boxes = refined([box(frame, 0, 0, score=score) for frame, score in enumerate(scores)], 30).boxes
    assert boxes.sample.tolist() == list(range(10, 18)) and boxes.score.argmin() == 3


@pytest.mark.parametrize(("rate", "most_error"), [(2, 0.2), (10, 0.15)])
def test_a_sharp_turn_is_not_cut(rate, most_error):
    """The car takes a bend of 12 m at 5 m/s, and its yaw passes through a half turn."""
    angles = 2 + np.arange(8 * rate) / rate * 5 / 12
    truth = 12 * np.column_stack([np.sin(angles), -np.cos(angles)])
    places = truth + np.random.default_rng(0).normal(0, 0.05, truth.shape)
    tracks = refined([box(n, *places[n], angles[n]) for n in range(len(angles))], len(angles), rate)
    flat = tracks.boxes.cuboids.flat()
    assert set(tracks.identities) == {1} and np.linalg.norm(flat[:, :2] - truth, axis=1).max() < most_error
    assert np.cos(flat[:, 6] - angles).min() > np.cos(0.08)


def test_neighbours_and_scenes_stay_apart():
    person = {"size": (0.7, 0.7, 1.8), "label": PEDESTRIAN}
    rows = [each for frame in range(20) for each in (box(frame, 0, 0, 3), box(frame, 0, 1.2, **person))]
    tracks = refined(rows, scenes=2)
    found = set(zip(tracks.identities, tracks.boxes.label, tracks.boxes.sample // 10, strict=True))
    assert len(tracks.boxes) == 40 and len(found) == len(set(tracks.identities)) == 4
    np.testing.assert_allclose(tracks.boxes.cuboids.flat()[tracks.boxes.label == CAR, 6], 3)


def test_a_short_log_keeps_its_objects_and_an_empty_one_has_none():
    assert len(refined([box(frame, 0, 0, score=0.35) for frame in range(3)], 3, rate=10).boxes) == 3
    assert not len(refined([]).boxes)
