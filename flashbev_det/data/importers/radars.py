"""Radars' files are rewritten as nuScenes' sweeps, which hold velocities over the ground."""

import logging
from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from flashbev_det.core.files import writing
from flashbev_det.core.geometry.radar import FIELDS, GROUND_VELOCITY, RELATIVE_VELOCITY
from flashbev_det.data.importers.recordings import SCAN_GAP, RecordedFrame, SensorFile
from flashbev_det.data.importers.timing import Trajectory, own_velocities
from flashbev_det.data.sensors.radar import read_sweep, warn_of_unused_fields
from flashbev_det.data.tables.writer import RADAR_POINT, radar_pcd

log = logging.getLogger(__name__)

_TRIED_SCANS = 20  # Of each radar, to tell what its radial velocity means.
_LEAST_POINTS = 100
_LEAST_SPEED = 1.0  # Metres a second along a point's ray.
_STILL = 0.25  # The share of the radar's own speed, under which a point counts as standing still.


def prepare_radars(frames: list[RecordedFrame]) -> None:
    """Give each radar's capture the radar's own velocity, where times and poses tell it.

    This comes before a scene is split, which would cost the frames at the cut a neighbour.
    """
    firsts = {name: capture for frame in reversed(frames) for name, capture in frame.radars.items()}
    for first in firsts.values():
        assert first.radar is not None
        read_radar_file(first)  # This names a damaged file.
        warn_of_unused_fields(first.path, first.radar)
    if frames[0].microseconds is None or frames[0].global_from_ego is None:
        return
    moving: dict[str, list[RecordedFrame]] = defaultdict(list)
    for _, group in groupby(frames, lambda frame: frame.scene):
        scene = list(group)
        for number, frame in enumerate(scene):
            for name, capture in frame.radars.items():
                velocity = capture.velocity  # A bag's own poses are denser than its frames.
                if velocity is None:
                    velocity = _own_velocity(frame, scene[max(number - 1, 0) : number + 2], capture)
                if velocity is not None:
                    frame.captures[name] = replace(capture, velocity=velocity)
                    moving[name].append(frame)

    for name, own in moving.items():
        if (meaning := _meaning([frame.captures[name] for frame in own])) != "relative":
            log.info(
                "The radial velocity of %s is taken as %s: only then does the world stand still.",
                name,
                meaning,
            )
            for frame in (moment for each in frames for moment in each.moments):
                if (sweep := frame.radars.get(name)) and sweep.radar and not sweep.radar.radial_velocity:
                    frame.captures[name] = replace(sweep, radar=replace(sweep.radar, radial_velocity=meaning))


def read_radar_file(capture: SensorFile) -> np.ndarray:
    """Read a radar's points (P, 19), in its own frame."""
    assert capture.radar is not None
    return read_sweep(capture.path, capture.radar, capture.velocity)


def write_sweep(capture: SensorFile, path: Path) -> None:
    """Write into a folder that nobody sees before it is whole, so no file needs to wait for the disk."""
    records = unstructured_to_structured(read_radar_file(capture)[:, : len(FIELDS)], RADAR_POINT)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(radar_pcd(records))


def _own_velocity(
    frame: RecordedFrame, around: list[RecordedFrame], capture: SensorFile
) -> np.ndarray | None:
    """Differentiate the radar's path, which a turn bends, through the frames `around` this one.

    The result (3,) is along the radar's own axes, or None if no other frame is near in time.
    """
    now = frame.microseconds or 0
    near = {
        each.microseconds: each.pose for each in around if abs((each.microseconds or 0) - now) <= SCAN_GAP
    }
    if len(near) < 2:
        return None
    path = Trajectory(np.array(list(near)), np.array(list(near.values())) @ capture.ego_from_sensor)
    return own_velocities(path.at, np.array([now]))[0]


def _meaning(captures: list[SensorFile]) -> str:
    """Tell what a radar's radial velocity is, from the fact that most of what a radar sees stands still."""
    unstated = [each for each in captures if each.radar and not each.radar.radial_velocity]
    ratios: list[float] = []
    speeds = [np.linalg.norm(np.asarray(each.velocity)) for each in unstated]
    for number in np.argsort(speeds)[-_TRIED_SCANS:]:
        points = read_radar_file(unstated[number])
        measured = points[:, RELATIVE_VELOCITY]
        own = points[:, GROUND_VELOCITY] - measured
        square = np.square(own).sum(1)
        is_telling = square >= _LEAST_SPEED**2
        ratios += ((measured * own).sum(1)[is_telling] / square[is_telling]).tolist()
    for meaning, of_still in (("compensated", 0), ("reversed", 1)):
        if len(ratios) >= _LEAST_POINTS and np.median(np.abs(np.subtract(ratios, of_still))) < _STILL:
            return meaning
    return "relative"
