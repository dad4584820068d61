from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, blocks
from scipy.spatial.transform import Rotation

from flashbev_det.inference import Box, Camera, Predictor, Result, UserError

CHECKPOINT = ROOT / "tests/checkpoints/released/format_1/first.ckpt"
STILL = np.eye(4)


@pytest.fixture(scope="module")
def cameras():
    image = np.random.default_rng(0).integers(256, size=(90, 160, 3), dtype=np.uint8)
    return [
        Camera("front", image, [[120, 0, 80], [0, 120, 45], [0, 0, 1]], [1, 0, 1.5], [0.5, -0.5, 0.5, -0.5])
    ]


@pytest.fixture(scope="module")
def predictor():
    return Predictor(CHECKPOINT, device="cpu", score_threshold=0.001)


@pytest.fixture
def seen(monkeypatch):
    """The list of boxes that the predictor now finds in any frame."""
    boxes = [Box("car", 0.9, (10, 0, 1), (4.5, 1.9, 1.6), 0, (0, 0))]
    monkeypatch.setattr(Result, "of", lambda *given: Result(boxes, None, *given[2:]))
    return boxes


def tracks(result):
    return [box.track for box in result.boxes]


def test_a_stream_gives_the_predictors_boxes_with_identities(predictor, cameras):
    stream, want = predictor.stream(), predictor(cameras)
    first, second = (stream(cameras, pose=STILL, timestamp=time) for time in (0, 0.05))
    assert [replace(box, track=None) for box in second.boxes] == want.boxes != []
    assert tracks(first) == tracks(second) == list(range(1, len(want.boxes) + 1))
    np.testing.assert_array_equal(second.vehicle, want.vehicle)


def test_the_pose_takes_out_the_rigs_own_motion(predictor, cameras, seen):
    with_pose, without, got = predictor.stream(), predictor.stream(stationary=True), []
    for frame in range(5):
        turn, pose = Rotation.from_euler("z", 0.6 * frame).as_matrix(), np.eye(4)
        pose[:3, :3], pose[:3, 3] = turn, (5e5 + 12 * frame, 4e6, 0)
        centres = (
            np.array([[5e5 + 15 * frame + 15 * n, 4e6 + 20, 1] for n in range(3)]) - pose[:3, 3]
        ) @ turn
        velocity = tuple((np.array([30, 0, 0]) @ turn)[:2])
        seen[:] = [replace(seen[0], centre=tuple(c), yaw=-0.6 * frame, velocity=velocity) for c in centres]
        got.append(tracks(with_pose(cameras, pose=pose.tolist(), timestamp=1.7e9 + frame / 2)))
        last = tracks(without(cameras, timestamp=frame / 2))
    assert got == [[1, 2, 3]] * 5 and last != [1, 2, 3]


@pytest.mark.parametrize(
    ("times", "want"),
    [
        ([0, 0, np.float32(3)], [1, 1, 1]),
        ([0, 4, 4.5], [1, 2, 2]),
        ([1, 0.9, 1], [1, 2, 2]),
    ],
    ids=["uneven", "gap", "backwards"],
)
def test_when_a_stream_starts_afresh(predictor, cameras, seen, times, want):
    stream = predictor.stream()
    assert [tracks(stream(cameras, pose=STILL, timestamp=time))[0] for time in times] == want


def test_timestamps_in_a_smaller_unit_are_pointed_out_once(predictor, cameras, seen, caplog):
    stream = predictor.stream(stationary=True)
    assert [tracks(stream(cameras, timestamp=500 * frame))[0] for frame in range(5)] == [1, 2, 3, 4, 5]
    assert caplog.text.count("Are the timestamps in seconds") == 1


def test_a_stationary_stream_takes_no_pose(predictor, cameras):
    with pytest.raises(UserError, match="stationary=True takes no pose"):
        predictor.stream(stationary=True)(cameras, pose=STILL, timestamp=0)


def test_a_model_without_boxes_or_memory_needs_no_motion(checkpoints, cameras):
    predictor = Predictor(checkpoints["simplebev"], device="cpu")
    np.testing.assert_array_equal(predictor.stream()(cameras).vehicle, predictor(cameras).vehicle)


def test_streams_are_independent(predictor, cameras, seen):
    a, b = [predictor.stream(stationary=True) for _ in range(2)]
    got = [(*tracks(a(cameras, timestamp=t)), *tracks(b(cameras, timestamp=9 - t))) for t in range(3)]
    assert got == [(1, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"pose": None}, r"pose=.*stationary=True"),
        ({"timestamp": None}, "timestamp="),
        ({"pose": np.eye(3)}, "pose must be 4 rows of 4"),
        ({"pose": ([0, 0, 0], [1, 0, 0, 0])}, "pose must be 4 rows of 4"),
        ({"pose": {"translation": [0, 0, 0]}}, "pose must be 4 rows of 4"),
        ({"pose": STILL * np.nan}, "finite"),
        ({"pose": STILL + np.eye(4, k=-3)}, "transposed"),
        ({"pose": np.diag([2, 2, 2, 1])}, "no rotation"),
        ({"pose": np.diag([1, -1, 1, 1])}, "no rotation"),
        ({"pose": np.diag([1, -1, -1, 1])}, "z up"),
        *(({"timestamp": t}, "number of seconds") for t in (1533151603547590, np.nan, "1", True, [1])),
        ({"cameras": []}, "needs a list of cameras"),
    ],
)
def test_a_refused_call_leaves_the_stream_as_it_was(predictor, cameras, seen, fault, message):
    stream, frame = predictor.stream(), {"cameras": cameras, "pose": STILL}
    stream(**frame, timestamp=0)
    with pytest.raises(UserError, match=message):
        stream(**frame | {"timestamp": 99} | fault)
    assert tracks(stream(**frame, timestamp=0.5)) == [1]


def test_a_frame_without_boxes_is_a_gap(predictor, cameras, seen):
    stream, box = predictor.stream(), seen[0]
    got = []
    for number, boxes in enumerate([[], [box], [], [box]]):
        seen[:] = boxes
        got.append(tracks(stream(cameras, pose=STILL, timestamp=number / 2)))
    assert got == [[], [1], [], [1]]


def test_the_example_runs(cameras, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "last.ckpt").write_bytes(CHECKPOINT.read_bytes())
    exec(*blocks("tracking.md", "python"), {"recording": [(cameras, STILL, 0), (cameras, STILL, 0.1)]})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["1", "2", "3"] * 2
