"""A whole log's boxes are refined into labels, by what each object's past and future say of it.

The tracker runs without classes. Each track then gets one class, one size, one score and a smooth path.
All tracks of a scene are refined at once, as rows in order of track and time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from flashbev_det.core.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.core.geometry.rows import Rows
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.detection.overlap import box_ious
from flashbev_det.evaluation.detection.protocol import PROTOCOL
from flashbev_det.evaluation.submission import Submission, SubmissionFile, is_moving, to_world
from flashbev_det.evaluation.tracking.offline import scenes_with_progress, track_scene
from flashbev_det.evaluation.tracking.tracker import Tracker

_SAME_OBJECT = 0.2  # The IoU from above at which two boxes of a frame are guesses at one object.
_FAINT = 1 / 3  # A box with a smaller share of its track's best score may be noise that the track ran into.
_LONGEST_FILL = 1.6  # Seconds between two boxes, up to which the frames between them get one too.
_FILLED_SCORE = 0.5  # The share of its track's score that such a box gets.
_DOUBT = 1.5  # Seconds. A track is scored as if it had also been missed for this long, so a stray one sinks.
_MOST_DOUBT = 0.25  # The share of its scene's length to which that is cut.
_SPREADS = (0.15, 0.3, 0.6, 1.2, 2.4)  # Seconds: the windows in which a path may count as straight.
_NEIGHBOURS = 40  # The most boxes to either side that a window holds.
_DRIVING = 1.5  # Metres a second, from which an object is taken to head where it moves.
_BLOCK = 1 << 11  # The places that are fitted at once, whose windows then stay in the cache.


@dataclass(frozen=True)
class Tracks(Rows):
    boxes: WorldBoxes  # By sample.
    identities: np.ndarray  # (M,), counted from 1


def refined_scenes(detections: SubmissionFile, split: Split, max_gap: float) -> Iterator[Submission]:
    """Refine a file's scenes in turn. Every track stays, since the weak ones raise a score too."""
    frames = split.keyframes
    unmoved = np.broadcast_to(np.eye(4), frames.global_from_ego.shape)
    for samples in scenes_with_progress(frames.scene, "Refining"):
        scene = detections.submission(samples)
        boxes = scene.boxes[~np.isnan(scene.boxes.cuboids.axes[:, 0, 0])]  # Those have no yaw.
        boxes = _refine_scene(boxes, samples, frames.timestamp, max_gap, 0).boxes
        boxes = boxes[np.lexsort((-boxes.score, boxes.sample))]
        rank = np.arange(len(boxes)) - np.searchsorted(boxes.sample, boxes.sample)
        boxes = boxes[(rank < PROTOCOL.max_boxes_per_sample) & np.isin(boxes.sample, scene.samples)]
        # This sets each attribute by the refined speed.
        boxes = to_world(boxes.sample, boxes.cuboids.flat(), boxes.score, boxes.label, unmoved, split.classes)
        yield replace(scene, boxes=boxes)


def refine_scenes(
    boxes: WorldBoxes, scene: np.ndarray, timestamp: np.ndarray, max_gap: float, least_score: float
) -> Tracks:
    """Refine a detector's boxes, and drop the tracks whose score is under `least_score`.

    Args:
        boxes: By sample.
        scene: (S,) of the samples, which are in order of scene and time.
        timestamp: (S,) microseconds.
        max_gap: The most seconds between two successive boxes of a track.
    """
    parts = []
    issued = 0
    for samples in scenes_with_progress(scene, "Refining"):
        own = slice(*np.searchsorted(boxes.sample, [samples.start, samples.stop]))
        tracks = _refine_scene(boxes[own], samples, timestamp, max_gap, least_score)
        parts.append(replace(tracks, identities=tracks.identities + issued))
        issued += tracks.identities.max(initial=0)
    return Tracks.joined(parts)


def _refine_scene(
    boxes: WorldBoxes, samples: range, timestamp: np.ndarray, max_gap: float, least_score: float
) -> Tracks:
    leader = _leaders(boxes, samples)
    is_leader = leader == np.arange(len(boxes))
    classless = replace(boxes[is_leader], label=np.zeros(is_leader.sum(), int))
    with_velocity = [0] if is_moving(boxes.cuboids.velocity[:, :2]).any() else []
    track = np.zeros(len(boxes), int)
    track[is_leader] = track_scene(Tracker(max_gap), classless, samples, timestamp, with_velocity)[1] - 1
    track = _split_off_faint_ends(track[leader], boxes)

    seen = np.flatnonzero(is_leader)[np.argsort(track[is_leader], kind="stable")]
    spans = _spans(track[seen], boxes.sample[seen], timestamp)
    lengths = np.bincount(track[seen], spans)
    scores = np.bincount(track[seen], boxes.score[seen]) / (lengths + _doubt(timestamp[samples]))
    is_kept = scores >= least_score
    if not is_kept.any():
        return Tracks(boxes[:0], track[:0])
    number = is_kept.cumsum() - 1  # Of each track, among those that are kept.
    seen, spans = [each[is_kept[track[seen]]] for each in (seen, spans)]

    # Each box that was seen gives its own row, and one for each frame of a short gap after it.
    source, step = _ragged(spans)
    sample = boxes.sample[seen][source] + step
    seconds = (timestamp - timestamp[samples.start]) / 1e6
    labels, sizes, guess = _classes_and_sizes(boxes, track, leader)
    guesses = boxes[guess[seen]]
    paths = _Paths(number[track[seen]], seconds[guesses.sample], guesses.cuboids.flat(), _trust(guesses))
    own = paths.track[source]
    centres, velocities, yaws = paths.at(own, source + (step > 0), seconds[sample], paths.spreads())
    yaws = _headings(paths, own, step == 0, velocities, yaws)
    origin = seen[source]  # The leader that each refined box stands for.
    # A box's own score counts too, since even a sure track is less well placed where it is hardly seen.
    score = np.sqrt(scores[track[origin]] * boxes.score[origin].clip(0))
    refined = replace(
        guesses[source],
        sample=sample,
        label=labels[track[origin]],
        cuboids=Cuboids.from_flat(np.column_stack([centres, sizes[track[origin]], yaws, velocities[:, :2]])),
        score=score * np.where(step == 0, 1, _FILLED_SCORE),
    )
    return Tracks(refined, own + 1)[np.argsort(sample, kind="stable")]


def _leaders(boxes: WorldBoxes, samples: range) -> np.ndarray:
    """Give for each box the row of the strongest guess at its object, of any class. That may be itself."""
    flat = boxes.cuboids.flat()
    leader = list(range(len(boxes)))
    for start, end in pairwise(np.searchsorted(boxes.sample, np.arange(samples.start, samples.stop + 1))):
        ranked = start + np.argsort(-boxes.score[start:end], kind="stable")
        radius = flat[ranked, 3:5].max(initial=0)
        pairs = KDTree(flat[ranked, :2]).query_pairs(radius, output_type="ndarray")
        pairs = ranked[pairs[np.argsort(pairs[:, 0], kind="stable")]]
        overlap, _ = box_ious(flat[pairs[:, 0]], flat[pairs[:, 1]])
        for strong, weak in pairs[overlap > _SAME_OBJECT].tolist():
            if leader[strong] == strong and leader[weak] == weak:
                leader[weak] = strong
    return np.array(leader, dtype=int)


def _split_off_faint_ends(track: np.ndarray, boxes: WorldBoxes) -> np.ndarray:
    """Make tracks of their own of the boxes before a track's first clear one, and of those after its last.

    Once an object is out of sight, its track goes on through faint boxes, which would pull its score down.
    """
    count = track.max(initial=0) + 1
    best = np.zeros(count)
    np.maximum.at(best, track, boxes.score)
    is_clear = boxes.score >= _FAINT * best[track]
    first = np.full(count, np.inf)
    last = np.full(count, -np.inf)
    np.minimum.at(first, track[is_clear], boxes.sample[is_clear])
    np.maximum.at(last, track[is_clear], boxes.sample[is_clear])
    parts = 3 * track + (boxes.sample >= first[track]) + (boxes.sample > last[track])
    return np.unique(parts, return_inverse=True)[1]


def _doubt(timestamp: np.ndarray) -> float:
    """Give `_DOUBT` as a number of frames, for a scene that has these timestamps."""
    duration = (timestamp[-1] - timestamp[0]) / 1e6
    return (len(timestamp) - 1) * min(_DOUBT / duration, _MOST_DOUBT) if duration else 0.0


def _spans(track: np.ndarray, sample: np.ndarray, timestamp: np.ndarray) -> np.ndarray:
    """Count the frames that each box stands for: its own, and those of a short gap after it."""
    spans = np.ones(len(track), int)
    is_short = (np.diff(track) == 0) & (np.diff(timestamp[sample]) <= _LONGEST_FILL * 1e6)
    spans[:-1][is_short] = np.diff(sample)[is_short]
    return spans


def _ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of `counts` items, give each item's group and its place in that."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]


def _classes_and_sizes(
    boxes: WorldBoxes, track: np.ndarray, leader: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Let each track's boxes vote for its class.

    In each frame only a class's best box votes, or the many small guesses inside a bus would make it a car.

    Returns:
        Each track's class (T,) and that class's mean size (T, 3). Then for each leader (M,), the row of its
        guess of that class, or else its own.
    """
    trust = _trust(boxes)
    classes = boxes.label.max() + 1
    ranked = np.argsort(-boxes.score, kind="stable")
    voters = ranked[np.unique((leader * classes + boxes.label)[ranked], return_index=True)[1]]
    votes = np.zeros((track.max() + 1, classes))
    np.add.at(votes, (track[voters], boxes.label[voters]), trust[voters])
    labels = votes.argmax(1)
    alike = voters[boxes.label[voters] == labels[track[voters]]]
    sizes = np.zeros((len(votes), 3))
    np.add.at(sizes, track[alike], boxes.cuboids.size[alike] * trust[alike, None])
    guess = np.arange(len(boxes))
    guess[leader[alike]] = alike
    return labels, sizes / votes.max(1, keepdims=True), guess


def _headings(
    paths: "_Paths", track: np.ndarray, is_seen: np.ndarray, velocities: np.ndarray, yaws: np.ndarray
) -> np.ndarray:
    """Settle which way each track faces, since a detector often mistakes an object's rear for its front.

    Its motion tells, or else most of its boxes. The other arguments have a row for each refined box.
    """
    unwrapped = np.unwrap(yaws, period=np.pi)
    yaws = unwrapped - (unwrapped - yaws)[np.searchsorted(track, track)]
    courses = np.arctan2(velocities[:, 1], velocities[:, 0])
    by_motion = np.bincount(track, np.cos(courses - yaws) * (np.hypot(*velocities[:, :2].T) > _DRIVING))
    by_vote = np.bincount(paths.track, np.cos(paths.boxes[:, 6] - yaws[is_seen]) * paths.trust)
    forwards = np.where((np.bincount(paths.track) > 2) & (by_motion != 0), by_motion, by_vote)
    return yaws + np.pi * (forwards[track] < 0)


def _trust(boxes: WorldBoxes) -> np.ndarray:
    """Weigh boxes steeply by score, so that a few clear views outweigh many doubtful ones."""
    return np.maximum(boxes.score, 1e-3) ** 4


@dataclass(frozen=True)
class _Paths:
    """A track's path is smoothed by fitting a steady motion to its boxes in a Gaussian window."""

    track: np.ndarray  # (N,) rising from 0
    times: np.ndarray  # (N,) seconds, rising within a track
    boxes: np.ndarray  # (N, 9) flat
    trust: np.ndarray  # (N,) weights

    def spreads(self) -> np.ndarray:
        """Give each track the window in which the others predict its boxes best. A turn gets a short one."""
        lengths = np.bincount(self.track)
        rows = np.flatnonzero(lengths[self.track] > 2)
        surprises = []
        for spread in _SPREADS:
            spreads = np.full(len(lengths), spread)
            centres, _, _ = self.at(self.track[rows], rows, self.times[rows], spreads, blind=True)
            misses = np.hypot(*(centres[:, :2] - self.boxes[rows, :2]).T)
            surprises.append(np.bincount(self.track[rows], self.trust[rows] * misses, len(lengths)))
        return np.take(_SPREADS, np.argmin(surprises, axis=0))

    def at(
        self, track: np.ndarray, rows: np.ndarray, times: np.ndarray, spreads: np.ndarray, blind: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give centres (T, 3), velocities (T, 3) and yaws (T,), which are known only up to a half turn.

        Args:
            track: (T,) the track that each of them is wanted for.
            rows: (T,) the first box of that track which is not before that time.
            times: (T,) seconds.
            spreads: The window of each track.
            blind: Whether a fit does without any box of the very time that it is for.
        """
        first = np.maximum(rows - _NEIGHBOURS, np.searchsorted(self.track, track))
        counts = np.minimum(rows + _NEIGHBOURS + 1, np.searchsorted(self.track, track, "right")) - first
        yaw = self.boxes[:, 6]
        values = np.vstack([self.boxes.T[:3], np.cos(2 * yaw), np.sin(2 * yaw)])
        fits = [np.empty((8, 0))]
        for start in range(0, len(track), _BLOCK):
            block = slice(start, start + _BLOCK)
            window, step = _ragged(counts[block])
            near = first[block][window] + step
            offsets = self.times[near] - times[block][window]
            weights = np.exp(-((offsets / spreads[track[block]][window]) ** 2) / 2)
            weights += 1e-6 / (1 + np.square(offsets**2))  # Far boxes count where no near one does.
            weights *= self.trust[near] * ((offsets != 0) | (not blind))
            fits.append(_steady_motions(window, offsets, weights, values.take(near, 1)))
        centres, velocities, (cos, sin) = np.split(np.concatenate(fits, axis=1), [3, 6])
        return centres.T, velocities.T, np.arctan2(sin, cos) / 2


def _steady_motions(
    window: np.ndarray, offsets: np.ndarray, weights: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Fit (8, W) by weighted least squares: each window's place at offset 0, its velocity, and other means.

    Args:
        window: (P,) rising from 0.
        offsets: (P,) seconds.
        weights: (P,)
        values: (5, P): x, y, z, and two of which only the mean is wanted.
    """
    starts = np.flatnonzero(np.diff(window, prepend=-1))

    def total(terms: np.ndarray) -> np.ndarray:
        return np.add.reduceat(terms, starts, axis=-1)

    weights = weights / total(weights).clip(1e-300)[window]
    mean_time = total(weights * offsets)
    means = total(weights * values)
    lags = offsets - mean_time[window]
    variance = total(weights * lags**2).clip(1e-15)
    velocities = total(weights * lags * (values[:3] - means[:3].take(window, 1))) / variance
    return np.vstack([means[:3] - mean_time * velocities, velocities, means[3:]])
