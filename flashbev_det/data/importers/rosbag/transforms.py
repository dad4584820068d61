"""A bag's transforms form a tree of frames, which gives the sensors' mounts and the vehicle's poses."""

from array import array
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import blamed, require
from flashbev_det.core.geometry.frames import affine, rotation_matrices
from flashbev_det.data.importers.rosbag.storage import Message
from flashbev_det.data.importers.timing import Trajectory
from flashbev_det.data.sensors.calibration import parse_rig_file, read_mount, require_keys


def frame_name(frame_id: str) -> str:
    """Give a frame's name without the slash that ROS 1 often puts before it."""
    return frame_id.strip().lstrip("/")


def stamp_of(message: Message) -> int:
    """Give the time in a message's header, in microseconds."""
    return message.header.stamp.sec * 1_000_000 + (message.header.stamp.nanosec + 500) // 1000


@dataclass
class Link:
    """A link holds all that a bag says of one frame's pose in its `parent`."""

    parent: str
    child: str
    is_latched: bool = False  # Whether it is from tf_static, and so holds for all time.
    # Eight numbers for each pose: its time in microseconds, x, y, z, and its quaternion with w first.
    rows: array = field(default_factory=lambda: array("d"))
    lag: int = 0  # Microseconds from its last pose's time until that was logged.

    def add(self, stamp: int, logged: int, position: Message, rotation: Message) -> None:
        time = stamp or logged
        self.lag = logged - time
        self.rows.extend(
            (time, position.x, position.y, position.z, rotation.w, rotation.x, rotation.y, rotation.z)
        )

    def extend(self, later: "Link") -> None:
        self.rows.extend(later.rows)

    @cached_property
    def trajectory(self) -> Trajectory:
        rows = np.reshape(self.rows, (-1, 8))
        # A filter that has not yet started publishes NaN, or a quaternion of zeros.
        rows = rows[np.isfinite(rows).all(1) & (np.abs(np.linalg.norm(rows[:, 4:], axis=1) - 1) < 0.1)]
        require(len(rows), f"the transform from {self.parent} to {self.child} has no valid pose")
        rows = rows[-1:] if self.is_latched else rows[np.unique(rows[:, 0], return_index=True)[1]]
        return Trajectory(rows[:, 0].astype(int), affine(rotation_matrices(rows[:, 4:]), rows[:, 1:4]))

    @cached_property
    def moves(self) -> bool:
        """This is false too for a mount that is repeated on /tf, as ROS 1 often does."""
        return bool(np.ptp(self.trajectory.poses, axis=0).max() > 1e-9)

    def at(self, microseconds: np.ndarray) -> np.ndarray:
        """Give `parent_from_child` (N, 4, 4) at these times, which is NaN where it is unknown."""
        if self.moves:
            return self.trajectory.at(microseconds)
        return np.repeat(self.trajectory.poses[:1], len(microseconds), axis=0)


@dataclass
class FrameTree:
    """The tree has each link of tf and tf_static, by its parent and its child."""

    links: dict[tuple[str, str], Link] = field(default_factory=dict)

    def add(self, message: Message, logged: int, *, is_latched: bool) -> None:
        """Add the transforms of a TFMessage."""
        for each in message.transforms:
            ends = frame_name(each.header.frame_id), frame_name(each.child_frame_id)
            if ends not in self.links:
                self.links[ends] = Link(*ends, is_latched)
            self.links[ends].add(stamp_of(each), logged, each.transform.translation, each.transform.rotation)

    def overrule(self, mounts: list[Link]) -> None:
        """Add a user's mounts. Each takes the place of the one that the bag has for its child."""
        children = {mount.child for mount in mounts}
        reverse = {(mount.child, mount.parent) for mount in mounts}
        for ends, link in list(self.links.items()):
            if (link.child in children or ends in reverse) and not link.moves:
                del self.links[ends]
        self.links |= {(mount.parent, mount.child): mount for mount in mounts}

    @property
    def frames(self) -> list[str]:
        return sorted({frame for ends in self.links for frame in ends})

    def ancestors(self, frame: str) -> list[str]:
        """List the frames above this one, from its parent to the root."""
        parents = {child: parent for parent, child in self.links}
        line = [frame]
        while line[-1] in parents and parents[line[-1]] not in line:
            line.append(parents[line[-1]])
        return line[1:]

    def path(self, target: str, source: str) -> list[Link] | None:
        """Find the fewest links that lead from `target` to `source`, if any do."""
        paths: dict[str, list[Link]] = {target: []}
        for frame in (reached := [target]):
            for link in self.links.values():
                other = {link.parent: link.child, link.child: link.parent}.get(frame)
                if other is not None and other not in paths:
                    paths[other] = [*paths[frame], link]
                    reached.append(other)
        return paths.get(source)

    def at(self, target: str, source: str, microseconds: np.ndarray) -> np.ndarray:
        """Give `target_from_source` (N, 4, 4) at these times, which is NaN where it is unknown."""
        path = self.path(target, source)
        require(path is not None, f"no transform leads from {target} to {source}")
        poses = np.tile(np.eye(4), (len(microseconds), 1, 1))
        frame = target
        for link in path or ():
            step = link.at(microseconds)
            poses = poses @ (step if link.parent == frame else np.linalg.inv(step))
            frame = link.child if link.parent == frame else link.parent
        return poses


def read_mounts(path: Path) -> list[Link]:
    """Read the file of `bag.mounts`, which lists poses of a `child` frame in its `parent`."""
    require(path.is_file(), f"bag.mounts: {path} is not a file")
    entries = parse_rig_file(path, "file of mounts")
    require(
        isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries),
        f"{path} must be a list, whose entries have parent, child, translation and rotation",
    )
    links = []
    for number, entry in enumerate(entries, 1):
        with blamed(f"{path}, mount {number}"):
            require_keys(entry, ("parent", "child"))
            mount = read_mount(entry)
        ends = frame_name(str(entry["parent"])), frame_name(str(entry["child"]))
        links.append(Link(*ends, is_latched=True, rows=array("d", (0, *mount.translation, *mount.rotation))))
    return links
