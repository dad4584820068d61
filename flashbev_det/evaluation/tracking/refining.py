"""A whole log's boxes are refined into labels, by what each object's past and future say of it.

The tracker runs without classes. Each track then gets one class, one size, one score and a smooth path.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree
from tqdm import tqdm

from flashbev_det.core.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.data.tables.splits import Split
from flashbev_det.evaluation.detection.overlap import box_ious
from flashbev_det.evaluation.detection.protocol import PROTOCOL
from flashbev_det.evaluation.submission import Submission, to_world
from flashbev_det.evaluation.tracking.offline import track_scenes

_SAME_OBJECT = 0.2  # The IoU from above at which two boxes of a frame are guesses at one object.
_LONGEST_FILL = 1.6  # Seconds between two boxes, up to which the frames between them get one too.
_FILLED_SCORE = 0.5  # The share of its track's score that such a box gets.
_DOUBT = 1.5  # Seconds. A track is scored as if it had also been missed for this long, so a stray one sinks.
_MOST_DOUBT = 0.25  # The share of its scene's length to which that is cut.
_SPREADS = (0.15, 0.3, 0.6, 1.2, 2.4)  # Seconds: the windows in which a path may count as straight.
_NEIGHBOURS = 40  # The most boxes to either side that a window holds.
_DRIVING = 1.5  # Metres a second, from which an object is taken to head where it moves.


@dataclass(frozen=True)
class Tracks:
    boxes: WorldBoxes  # By sample.
    identities: np.ndarray  # (M,), counted from 1


def refine_submission(detections: Submission, split: Split, max_gap: float) -> Submission:
    """Refine a file's detections. Every track stays, since a score is the better for the weak ones too."""
    frames = split.keyframes
    boxes = detections.boxes[np.argsort(detections.boxes.sample, kind="stable")]
    boxes = boxes[~np.isnan(boxes.cuboids.axes[:, 0, 0])]  # A rotation of zero length has no yaw.
    boxes = refine_scenes(boxes, frames.scene, frames.timestamp, max_gap).boxes
    boxes = boxes[np.lexsort((-boxes.score, boxes.sample))]
    rank = np.arange(len(boxes)) - np.searchsorted(boxes.sample, boxes.sample)
    boxes = boxes[(rank < PROTOCOL.max_boxes_per_sample) & np.isin(boxes.sample, detections.samples)]
    # This sets each attribute by the refined speed.
    unmoved = np.broadcast_to(np.eye(4), frames.global_from_ego.shape)
    boxes = to_world(boxes.sample, boxes.cuboids.flat(), boxes.score, boxes.label, unmoved, split.classes)
    return replace(detections, boxes=boxes)


def refine_scenes(
    boxes: WorldBoxes, scene: np.ndarray, timestamp: np.ndarray, max_gap: float, least_score: float = 0.0
) -> Tracks:
    """Refine a detector's boxes, and drop the tracks whose score is under `least_score`.

    Args:
        boxes: By sample.
        scene: (S,) of the samples, which are in order of scene and time.
        timestamp: (S,) microseconds.
        max_gap: The most seconds between two successive boxes of a track.
    """
    leader = _leaders(boxes, len(scene))
    is_leader = leader == np.arange(len(boxes))
    classless = replace(boxes[is_leader], label=np.zeros(is_leader.sum(), int))
    identities = np.zeros(len(boxes), int)
    identities[is_leader] = track_scenes(classless, scene, timestamp, max_gap)[1]
    identities = identities[leader]

    seconds = (timestamp - timestamp[0]) / 1e6
    doubts = _doubts(scene, seconds)
    order = np.argsort(identities, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(identities[order])) + 1) if len(boxes) else []
    tracks = [boxes[:0]]
    for rows in tqdm(members, "Refining", unit="track", leave=False, disable=None):
        seen = rows[is_leader[rows]]
        samples = _with_gaps_filled(boxes.sample[seen], seconds)
        score = boxes.score[seen].sum() / (len(samples) + doubts[samples[0]])
        if score >= least_score:
            tracks.append(_refined(boxes[seen], boxes[rows], samples, seconds, score))
    joined = WorldBoxes.joined(tracks)
    by_sample = np.argsort(joined.sample, kind="stable")
    return Tracks(joined[by_sample], np.repeat(np.arange(len(tracks)), list(map(len, tracks)))[by_sample])


def _leaders(boxes: WorldBoxes, samples: int) -> np.ndarray:
    """Give for each box the row of the strongest guess at its object, of any class. That may be itself."""
    flat = boxes.cuboids.flat()
    leader = np.arange(len(boxes))
    starts = np.searchsorted(boxes.sample, np.arange(samples + 1))
    for start, end in pairwise(starts):
        ranked = start + np.argsort(-boxes.score[start:end], kind="stable")
        radius = flat[ranked, 3:5].max(initial=0)
        pairs = KDTree(flat[ranked, :2]).query_pairs(radius, output_type="ndarray")
        pairs = ranked[pairs[np.argsort(pairs[:, 0], kind="stable")]]
        overlap, _ = box_ious(flat[pairs[:, 0]], flat[pairs[:, 1]])
        for strong, weak in pairs[overlap > _SAME_OBJECT].tolist():
            if leader[strong] == strong and leader[weak] == weak:
                leader[weak] = strong
    return leader


def _doubts(scene: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Give `_DOUBT` for each sample (S,), as a number of its scene's frames."""
    doubts = np.zeros(len(scene))
    for own in np.split(np.arange(len(scene)), np.flatnonzero(scene[1:] != scene[:-1]) + 1):
        if duration := seconds[own[-1]] - seconds[own[0]]:
            doubts[own] = (len(own) - 1) * min(_DOUBT / duration, _MOST_DOUBT)
    return doubts


def _with_gaps_filled(seen: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """List the samples in which a track was `seen`, and those in its short gaps."""
    span = np.arange(seen[0], seen[-1] + 1)
    before = seen[np.searchsorted(seen, span, "right") - 1]
    after = seen[np.searchsorted(seen, span)]
    return span[seconds[after] - seconds[before] <= _LONGEST_FILL]


def _refined(
    seen: WorldBoxes, guesses: WorldBoxes, samples: np.ndarray, seconds: np.ndarray, score: float
) -> WorldBoxes:
    """Give a track's boxes in `samples`. Its `guesses` vote on the class, and that class's on the size."""
    alike = guesses[guesses.label == np.bincount(guesses.label, _trust(guesses)).argmax()]
    sizes = np.tile(np.average(alike.cuboids.size, 0, _trust(alike)), (len(samples), 1))

    path = _Path(seconds[seen.sample], seen.cuboids.flat(), _trust(seen))
    spread = min(_SPREADS, key=path.surprise) if len(seen) > 2 else _SPREADS[0]
    centres, velocities, yaws = path.at(seconds[samples], spread)
    # A detector often mistakes an object's rear for its front. Its motion tells, or else most of its boxes.
    yaws = np.unwrap(yaws, period=np.pi)
    courses = np.arctan2(velocities[:, 1], velocities[:, 0])
    by_motion = np.cos(courses - yaws) @ (np.linalg.norm(velocities[:, :2], axis=1) > _DRIVING)
    by_vote = np.cos(path.boxes[:, 6] - yaws[np.searchsorted(samples, seen.sample)]) @ path.trust
    yaws += np.pi * ((by_motion if len(seen) > 2 and by_motion else by_vote) < 0)

    return replace(
        alike[np.full(len(samples), alike.score.argmax())],
        sample=samples,
        cuboids=Cuboids.from_flat(np.column_stack([centres, sizes, yaws, velocities[:, :2]])),
        score=score * np.where(np.isin(samples, seen.sample), 1, _FILLED_SCORE),
    )


def _trust(boxes: WorldBoxes) -> np.ndarray:
    return np.maximum(boxes.score, 1e-3) ** 2


@dataclass(frozen=True)
class _Path:
    """A track's path is smoothed by fitting a steady motion to the boxes in a Gaussian window."""

    times: np.ndarray  # (N,) seconds, rising
    boxes: np.ndarray  # (N, 9) flat
    trust: np.ndarray  # (N,) weights

    def at(
        self, times: np.ndarray, spread: float, *, blind: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give centres (T, 3), velocities (T, 3) and yaws (T,), which are known only up to a half turn.

        If the fit is `blind`, it does without any box of the very time that it is for.
        """
        count = min(_NEIGHBOURS, len(self.times))
        wanted = np.searchsorted(self.times, times)[:, None] + np.arange(-count, count + 1)
        rows = wanted.clip(0, len(self.times) - 1)
        offsets = self.times[rows] - times[:, None]
        # The floor lets far boxes count where no near one does, as across a gap.
        weights = self.trust[rows] * (np.exp(-((offsets / spread) ** 2) / 2) + 1e-6 / (1 + offsets**4))
        weights *= (rows == wanted) & ((offsets != 0) | (not blind))
        weights /= weights.sum(1, keepdims=True).clip(1e-300)

        places = self.boxes[rows, :3]
        mean_time = (weights * offsets).sum(1, keepdims=True)
        mean_place = np.einsum("tk,tkc->tc", weights, places)
        lags = offsets - mean_time
        variance = (weights * lags**2).sum(1, keepdims=True).clip(1e-15)
        velocities = np.einsum("tk,tkc->tc", weights * lags, places - mean_place[:, None]) / variance
        yaws = np.angle((weights * np.exp(2j * self.boxes[rows, 6])).sum(1)) / 2
        return mean_place - mean_time * velocities, velocities, yaws

    def surprise(self, spread: float) -> float:
        """Say how far the boxes lie from where the others put them. A turn thus gets a short window."""
        centres, _, _ = self.at(self.times, spread, blind=True)
        return float(self.trust @ np.linalg.norm(centres[:, :2] - self.boxes[:, :2], axis=1))
