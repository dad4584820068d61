import numpy as np
import pytest

from flashbev_det.evaluation.tracking.tracker import Tracker

UNKNOWN = (np.nan, np.nan)


def car(x, y=0, velocity=UNKNOWN, yaw=0):
    return [x, y, 0, 4.5, 1.9, 1.6, yaw, *velocity]


def run(frames, labels=None, scores=None, seconds=0.5):
    tracker = Tracker()
    identities = []
    for number, boxes in enumerate(frames):
        label = np.array(labels[number] if labels else [0] * len(boxes), dtype=int)
        score = np.array(scores[number] if scores else [0.8] * len(boxes))
        identities.append(tracker.update(np.reshape(boxes, (-1, 9)), label, score, seconds)[0].tolist())
    return identities


def test_velocities_follow_a_queue_in_which_each_car_takes_the_place_of_the_next():
    def queue(velocity):
        return [[car(8 * place, 0, velocity) for place in range(4)]] * 2

    assert run(queue((16, 0))) == [[1, 2, 3, 4], [5, 1, 2, 3]]
    assert run(queue(UNKNOWN)) == [[1, 2, 3, 4]] * 2


@pytest.mark.parametrize(("speed", "velocity"), [(25, UNKNOWN), (15, (0, 0)), (15, (-15, 0)), (70, (70, 0))])
def test_a_fast_car_is_followed_with_a_right_a_wrong_or_no_velocity(speed, velocity):
    assert run([[car(speed * frame / 2, 0, velocity)] for frame in range(6)]) == [[1]] * 6


@pytest.mark.parametrize("velocity", [(10, 0), UNKNOWN])
@pytest.mark.parametrize(("missed", "identity"), [(1, 1), (5, 1), (6, 2)])
def test_a_track_survives_a_short_gap(missed, identity, velocity):
    frames = [
        [car(5 * frame, 0, velocity)] if not 3 <= frame < 3 + missed else [] for frame in range(4 + missed)
    ]
    assert run(frames)[-1] == [identity]


def test_another_class_or_a_distant_box_starts_a_track():
    assert run([[car(0)], [car(0)], [car(0, 30)]], labels=[[0], [1], [1]]) == [[1], [2], [3]]


def test_a_weak_box_does_not_take_a_strong_ones_track():
    assert run([[car(0)], [car(0.1), car(0, 0.8)]], scores=[[0.9], [0.05, 0.9]])[1] == [2, 1]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("seconds", [0.05, 0.5])
def test_noisy_traffic_in_any_order_keeps_its_identities(seed, seconds):
    rng = np.random.default_rng(seed)
    count = 12
    start = rng.uniform(-20, 20, count)
    speed = rng.uniform(-15, 15, count)
    objects = []
    frames = []
    for frame in range(20):
        objects.append([each for each in rng.permutation(count) if frame < 2 or rng.random() > 0.15])
        boxes = [car(start[n] + speed[n] * frame * seconds, 4 * n, (speed[n], 0)) for n in objects[-1]]
        frames.append(rng.normal(boxes, 0.15) * ([1] * 7 + [np.nan if seed % 2 else 1] * 2))
    pairs = set(zip(np.concatenate(objects), np.concatenate(run(frames, seconds=seconds)), strict=True))
    assert len(pairs) == len({identity for _, identity in pairs}) == count


@pytest.mark.parametrize(("seconds", "unknown"), [(0.5, 0), (0.5, 0.5), (0.5, 1), (0.1, 0.2)])
def test_the_bound_on_a_tracks_reach_changes_no_identity(monkeypatch, seconds, unknown):
    rng = np.random.default_rng(0)
    frames = rng.uniform([-40, -40, 0, 0.3, 1, 1, -3, -1, -1], [40, 40, 1, 4, 2, 2, 3, 1, 1], (25, 150, 9))
    labels = rng.integers(3, size=(25, 150))
    frames[..., 3] *= 1 + 2 * labels
    frames[..., 7:] *= (1 + 10 * labels)[..., None]
    frames[rng.random((25, 150)) < unknown, 7:] = np.nan
    bounded = run(frames, labels.tolist(), seconds=seconds)
    monkeypatch.setattr("flashbev_det.evaluation.tracking.tracker._evidence_radius", lambda *_: np.inf)
    assert bounded == run(frames, labels.tolist(), seconds=seconds) and np.max(bounded) < 3000
