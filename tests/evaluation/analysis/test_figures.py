"""Seeded faults whose answer is known, and the scorer and a plain bootstrap as oracles."""

from dataclasses import replace

import numpy as np
import pytest

from flashbev_det.evaluation.analysis import resampling
from flashbev_det.evaluation.analysis.drawing import draw_sample
from flashbev_det.evaluation.analysis.figures import analyse
from flashbev_det.evaluation.analysis.page import comparison_findings, findings
from flashbev_det.evaluation.analysis.run import ap_of_ranks, match_run
from flashbev_det.evaluation.detection.protocol import ego_distances, protocol_for
from flashbev_det.evaluation.detection.scoring import ERRORS, score_detections
from flashbev_det.evaluation.submission import Submission

CAR = 0
TRUCK = 1


def matched(split, boxes):
    samples = np.arange(len(split.keyframes))
    return match_run(Submission(samples, boxes, {}), split, protocol_for(split.classes.names))


def analysed(split, boxes, resample=False):
    run = matched(split, boxes)
    return analyse("a.json", run, score_detections(boxes, run.truth, run.samples), 3, resample=resample)


def moved(boxes, offset):
    centre = boxes.cuboids.centre + np.pad(np.broadcast_to(offset, (len(boxes), 2)), [(0, 0), (0, 1)])
    return replace(boxes, cuboids=replace(boxes.cuboids, centre=centre))


def noisy(boxes, seed, spread=0.5):
    """A detector with misses, duplicates and every kind of error."""
    rng = np.random.default_rng(seed)
    boxes = boxes[rng.integers(len(boxes), size=len(boxes))]
    count = len(boxes)
    cuboids = boxes.cuboids
    size = cuboids.size * rng.uniform(0.7, 1.3, (count, 3))
    velocity = rng.normal(0, 0.3, (count, 3))
    cuboids = replace(cuboids, size=size, velocity=np.nan_to_num(cuboids.velocity) + velocity)
    attribute = boxes.attribute * (rng.random(count) < 0.8)
    boxes = replace(boxes, cuboids=cuboids, attribute=attribute, score=rng.random(count))
    return moved(boxes, rng.normal(0, spread, (count, 2)))


def with_scenes(split, scene):
    return replace(split, keyframes=replace(split.keyframes, scene=np.array(scene).astype(str)))


def test_ap_from_ranks_is_the_devkits_formula():
    rng = np.random.default_rng(0)
    for _ in range(400):
        is_hit = rng.random(rng.integers(1, 130)) < rng.random()
        labels = max(rng.choice([is_hit.sum(), is_hit.sum() + 3, 100, 200]), is_hit.sum(), 1)
        hits = is_hit.cumsum()
        precision = np.interp(
            np.linspace(0, 1, 101), hits / labels, hits / (1 + np.arange(len(hits))), right=0
        )
        want = (precision[11:] - 0.1).clip(0).mean() / 0.9
        assert ap_of_ranks(np.flatnonzero(is_hit), np.flatnonzero(~is_hit), labels) == pytest.approx(want)


@pytest.mark.parametrize("cause", ["missed", "wrong_class", "position", "duplicate", "background"])
def test_a_seeded_fault_is_the_only_cause_and_explains_all_lost_ap(split, perfect, cause):
    # Only labels far from all others get a fault, since in a crowd a faulty box matches a neighbour.
    centre = np.column_stack([perfect.cuboids.centre[:, :2], 100 * perfect.sample])
    nearest = np.sort(np.linalg.norm(centre[:, None] - centre, axis=2), axis=1)[:, 1]
    chosen = (nearest > 6) & (perfect.label == CAR)
    some = perfect[chosen]
    rest = perfect[~chosen]
    at_vehicle = split.keyframes.global_from_ego[some.sample, :2, 3] - some.cuboids.centre[:, :2]
    stray = moved(some, at_vehicle)
    apart = np.linalg.norm(stray.cuboids.centre[:, None] - perfect.cuboids.centre, axis=2)
    stray = stray[~((apart < 4.5) & (stray.sample[:, None] == perfect.sample)).any(1)]
    boxes, count = {
        "missed": (rest, len(some)),
        "wrong_class": (rest + replace(some, label=np.full(len(some), TRUCK)), len(some)),
        "position": (rest + moved(some, [2.5, 0]), len(some)),
        "duplicate": (perfect + moved(replace(some, score=some.score - 0.01), [0.7, 0]), len(some)),
        "background": (perfect + stray, len(stray)),
    }[cause]
    got = analysed(split, boxes)
    lost = 1 - got.report["mean_ap"]
    assert lost > 0.005 and count > 30
    for name, own in got.causes.items():
        assert (own.gain, own.count) == pytest.approx((lost, count) if name == cause else (0, 0)), name
    assert got.causes[cause].classes["pedestrian"] == 0 < got.causes[cause].classes["car"]
    assert findings(got)[0].section == "causes" and "to 1.000" in findings(got)[0].detail


def test_a_gain_is_what_the_scorer_gives_for_the_mended_file(split, perfect):
    kept = perfect[np.arange(len(perfect)) % 3 > 0]
    lone = kept[kept.label == TRUCK]
    got = analysed(split, kept + replace(lone, score=lone.score - 0.01))
    mended = analysed(split, kept).report["mean_ap"]
    assert got.report["mean_ap"] + got.causes["duplicate"].gain == pytest.approx(mended)
    assert got.report["mean_ap"] < mended < 0.8


@pytest.mark.parametrize(
    ("dimension", "part"),
    [
        ("distance", "20 to 30 m"),
        ("visibility", "60 to 80%"),
        ("size", "1 to 2.5 m"),
        ("speed", "0.2 to 2 m/s"),
    ],
)
def test_a_fault_shows_in_its_own_part_only(split, perfect, dimension, part):
    visibility = np.random.default_rng(0).choice([40, 60, 80, 100, -1], len(perfect))
    split = replace(split, annotations=replace(split.annotations, visibility=visibility))
    value, low, high = {
        "distance": (ego_distances(perfect, split.ground_truth()), 20, 30),
        "visibility": (visibility, 80, 81),
        "size": (perfect.cuboids.size[:, :2].max(1), 1, 2.5),
        "speed": (np.linalg.norm(perfect.cuboids.velocity, axis=1), 0.2, 2),
    }[dimension]
    inside = (value >= low) & (value < high)
    missing, shifted = [
        analysed(split, perfect[~inside] + faulty)
        for faulty in (perfect[:0], moved(perfect[inside], [0.1, 0]))
    ]
    assert sum(each.labels for each in missing.slices[dimension]) == len(perfect)
    assert part in [each.name for each in missing.slices[dimension]] and len(missing.slices[dimension]) > 2
    for lacking, off in zip(missing.slices[dimension], shifted.slices[dimension], strict=True):
        is_it = lacking.name == part
        assert lacking.mean_ap == pytest.approx(0 if is_it else 1) and (
            not is_it or lacking.labels == inside.sum()
        )
        assert off.errors["trans_err"] == pytest.approx(0.1 if is_it else 0)
    assert any(each.section == "slices" and part in each.claim for each in findings(missing))


def test_false_boxes_count_where_they_lie_or_else_in_every_part_alike(split, perfect):
    far = perfect[ego_distances(perfect, split.ground_truth()) > 30]
    cars = far[far.label == CAR]
    lone = np.linalg.norm(cars.cuboids.centre[:, None] - perfect.cuboids.centre, axis=2)
    cars = cars[((lone < 4.5) & (cars.sample[:, None] == perfect.sample)).sum(1) == 1]
    got = analysed(split, perfect + replace(cars, score=cars.score + 0.3))
    assert [part.mean_ap < 0.999 for part in got.slices["distance"]] == [False, False, False, True]
    overall = got.report["mean_dist_aps"]["car"]
    by_speed = [part.classes["car"] for part in got.slices["speed"] if "car" in part.classes]
    assert overall < 0.95 and all(
        own.ap == pytest.approx(overall, abs=0.02) for own in by_speed if own.labels > 50
    )


def test_thresholds_equal_a_count_at_each(split, perfect):
    boxes = noisy(perfect, 1)
    boxes = replace(boxes, score=boxes.score.round(2))  # A threshold cannot part tied scores.
    got = analysed(split, boxes).thresholds

    def counted(threshold):
        run = matched(split, boxes[(boxes.score >= threshold) & (boxes.label == CAR)])
        match = run.classes[CAR].by_distance[2]
        labels = len(run.classes[CAR].wanted)
        return (
            (match >= 0).mean(),
            (match >= 0).sum() / labels,
            2 * (match >= 0).sum() / (len(match) + labels),
        )

    curve = got.classes["car"]
    levels = np.unique(boxes.score[boxes.label == CAR])
    for step in (0, 37, 90):
        assert (curve.precision[step], curve.recall[step]) == pytest.approx(counted(got.scores[step])[:2])
    best = max(levels, key=lambda level: counted(level)[2])
    assert list(vars(curve.best).values())[1:] == pytest.approx(counted(best)) and 0 < best < 0.9
    assert levels[levels < best].max() < curve.best.threshold < best


@pytest.mark.parametrize(("low", "width"), [(0.5, 1e-4), (0.001, 0.004), (-20, 90)])
def test_the_printed_threshold_gives_the_printed_recall_at_any_range_of_scores(split, perfect, low, width):
    boxes = noisy(perfect, 1)
    boxes = replace(boxes, score=low + width * boxes.score)
    got = analysed(split, boxes)
    printed = float(findings(got)[-1].claim.split()[-1].rstrip("."))
    for kept in (boxes.score >= printed, boxes.score > printed):
        hits = sum((own.by_distance[2] >= 0).sum() for own in matched(split, boxes[kept]).classes)
        assert hits / len(perfect) == got.thresholds.overall.best.recall
    assert got.thresholds.scores[[0, -1]].tolist() == [boxes.score.min(), boxes.score.max()]


def test_a_class_that_matches_by_chance_does_not_bury_the_other_mistakes(split, perfect):
    missed = (perfect.sample == 20) & (perfect.label == CAR)
    cars = perfect[perfect.label == CAR]
    noise = replace(cars, label=np.full(len(cars), TRUCK), score=np.full(len(cars), 0.02))
    lucky = replace(perfect[perfect.label == TRUCK][:1], score=np.array([0.01]))
    got = analysed(split, perfect[~missed & (perfect.label != TRUCK)] + noise + lucky)
    assert got.thresholds.classes["truck"].best.threshold < 0.01
    assert not got.confusion.counts[:, TRUCK].any() and got.confusion.counts[CAR, -1] == missed.sum() > 0
    assert got.worst[0].sample == 20 and not len(got.worst[0].outcomes.false)


def test_a_box_on_an_unscored_label_is_not_on_background(split, perfect):
    hidden = (perfect.sample == 20) & (perfect.label == CAR)
    labels = replace(split.annotations.boxes, points=np.where(hidden, 0, 5))
    split = replace(split, annotations=replace(split.annotations, boxes=labels))
    got = analysed(split, replace(perfect, score=np.where(hidden, 0.95, perfect.score)))
    assert {name: own.count for name, own in got.causes.items() if own.count} == {"unscored": hidden.sum()}
    assert got.causes["unscored"].gain == pytest.approx(1 - got.report["mean_ap"])
    [worst] = got.worst
    drawn = [mark.kind for mark, _ in draw_sample(split, worst, 50).outlines]
    assert drawn.count("unscored") == drawn.count("false") == hidden.sum() > 0


def test_no_tag_hides_a_missed_object_and_none_is_a_dot(split, perfect):
    for worst in analysed(split, noisy(perfect, 1, spread=1)).worst:
        picture = draw_sample(split, worst, 50)
        tags = np.array([(tag.x, tag.y) for tag in picture.above.tags])
        missed = [path[2:6] for mark, path in picture.outlines if mark.kind == "missed"]
        assert len(tags) > 5 and len(missed) > 5
        for roof in missed:
            assert np.linalg.norm(np.diff(roof, axis=0), axis=1).min() > 7.99
            assert not (np.abs(tags - roof.mean(0)) < (14, 10)).all(1).any()


def test_the_confusion_and_the_worst_samples_of_seeded_mistakes(split, perfect):
    cars = np.flatnonzero(perfect.label == CAR)
    centre = perfect.cuboids.centre
    alone = [
        ((np.linalg.norm(centre - centre[row], axis=1) < 2.5) & (perfect.sample == perfect.sample[row])).sum()
        == 1
        for row in cars
    ]
    renamed = np.isin(np.arange(len(perfect)), cars[alone & (perfect.sample[cars] == 20)])
    gone = np.isin(perfect.sample, [60, 61])
    label = np.where(renamed, TRUCK, perfect.label)
    score = np.where(renamed, 0.9, perfect.score)
    boxes = replace(perfect, label=label, score=score)[~gone]
    got = analysed(
        split, boxes + replace(perfect, score=perfect.score - 0.45)[~gone & ~renamed]
    )  # Too weak to count.

    want = np.zeros((5, 5), int)
    np.add.at(want, (perfect.label, np.select([gone, renamed], [4, TRUCK], perfect.label)), 1)
    assert got.confusion.classes == list(split.classes.names) and renamed.sum() >= 3
    np.testing.assert_array_equal(got.confusion.counts, want)
    sizes = np.bincount(perfect.sample)
    assert [(each.sample, len(each.outcomes.missed), len(each.outcomes.false)) for each in got.worst] == [
        (60 + sizes[60:62].argmax(), sizes[60:62].max(), 0),
        (20, renamed.sum(), renamed.sum()),
    ]


def test_position_errors_are_along_and_across_the_line_of_sight(split, perfect):
    poses = split.keyframes.global_from_ego[perfect.sample]
    away = perfect.cuboids.centre[:, :2] - poses[:, :2, 3]
    away /= np.linalg.norm(away, axis=1, keepdims=True)
    left = np.cross([0, 0, 1], np.pad(away, [(0, 0), (0, 1)]))[:, :2]
    got = analysed(split, moved(perfect, -0.12 * away + 0.03 * left))
    for own in (got.position.overall, *got.position.classes.values(), *got.position.distance.values()):
        assert list(vars(own).values())[1:] == pytest.approx([0.12, 0.03, -0.12, 0.03])
    [said] = [each for each in findings(got) if each.section == "position"]
    assert "in depth" in said.claim and "0.12 m too near" in said.detail


def plain_draw(split, boxes, weights):
    """The scorer on a dataset that really holds each scene as often as it is drawn."""
    truth = split.ground_truth()
    scene = np.unique(split.keyframes.scene, return_inverse=True)[1]
    samples = np.repeat(np.arange(len(scene)), weights[scene].astype(int))

    def copies(own):
        new, rows = np.nonzero(samples[:, None] == own.sample)
        return replace(own[rows], sample=new)

    labels = copies(truth.boxes)
    tables = truth.tokens[samples], truth.global_from_ego[samples], labels, np.zeros(len(labels), bool)
    return score_detections(copies(boxes), type(truth)(*tables, truth.classes), np.arange(len(samples)))


def test_each_draw_and_the_intervals_equal_a_plain_bootstrap(split, perfect, monkeypatch):
    split = with_scenes(split, np.arange(81) // 7)
    draws = 40
    monkeypatch.setattr(resampling, "DRAWS", draws)
    files = [noisy(perfect, 2, 0.3), noisy(perfect, 3, 0.6)]
    weights = resampling.scene_weights(12)
    assert (weights.sum(1) == 12).all() and weights[1:].std() == pytest.approx(np.sqrt(11 / 12), abs=0.1)
    runs = [analysed(split, boxes, resample=True) for boxes in files]
    plain = [[plain_draw(split, boxes, each) for each in weights[1:]] for boxes in files]
    for run, want in zip(runs, plain, strict=True):
        # The counts of cars are interpolated, since they have over 256 hits. Those of trucks are exact.
        for name, tolerance in (("truck", 1e-9), ("motorcycle", 1e-9), ("car", 1e-3)):
            np.testing.assert_allclose(
                run.resampled.aps[name][1:], [each["mean_dist_aps"][name] for each in want], atol=tolerance
            )

    got = resampling.compare(*[(run.report, run.resampled) for run in runs])
    cases = [(got.mean_ap, lambda s: s["mean_ap"], 3e-4), (got.nd_score, lambda s: s["nd_score"], 2e-3)]
    cases += [(got.tp_errors[error], lambda s, error=error: s["tp_errors"][error], 1e-2) for error in ERRORS]
    for own, figure, tolerance in cases:
        assert own.difference == figure(runs[0].report) - figure(runs[1].report)
        want = np.quantile([figure(a) - figure(b) for a, b in zip(*plain, strict=True)], [0.025, 0.975])
        assert (own.low, own.high) == pytest.approx(want, abs=tolerance)
    assert comparison_findings(got)[0].claim.startswith("A has a higher mAP")


@pytest.mark.parametrize(
    ("scenes", "claim"), [(12, "the same mAP as B."), (3, "too few scenes"), (1, "too few")]
)
def test_a_run_does_not_differ_from_itself(split, perfect, scenes, claim):
    run = analysed(with_scenes(split, np.arange(81) % scenes), noisy(perfect, 4), resample=True)
    got = resampling.compare(*[(run.report, run.resampled)] * 2)
    np.testing.assert_array_equal(list(vars(got.nd_score).values()), [0, *[0 if scenes > 1 else np.nan] * 2])
    [said] = comparison_findings(got)
    assert claim in said.claim
