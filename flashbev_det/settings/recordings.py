"""These keys say how `import` and `predict source=` read recordings."""

from dataclasses import dataclass

from flashbev_det.settings.schema import key


@dataclass(kw_only=True)
class BagChoice:
    """Each of these is found in the bag, unless it is given."""

    lidars: list[str] | None = key("A bag's topics of LiDARs. The first times the frames.", None)
    cameras: list[str] | None = key("Its topics of images.", None)
    radars: list[str] | None = key("Its topics of radars' clouds.", None)
    ego_frame: str | None = key(
        "Its frame on the ground with x forward and z up; by default base_footprint or base_link.", None
    )
    poses: str | None = key("Its fixed frame, such as odom, or its topic of Odometry, or stationary.", None)
    mounts: str | None = key("A YAML file of mounts that its transforms lack, or have wrong.", None)


@dataclass(kw_only=True)
class RecordingSource:
    rate: float | None = key(
        "The most frames a second to take from a bag or Argoverse 2.", None, limits=(0.001, 1000)
    )
    tolerance: float | None = key(
        "The most seconds between a frame and a sensor's recording in it; by default 0.06.",
        None,
        limits=(0, 1),
    )
    lidar_height: float | None = key(
        "The LiDAR's height above the ground, in a bag or KITTI's layout; by default as the data shows it.",
        None,
        limits=(0, 100),
    )
    bag: BagChoice

    def reading_keys(self) -> list[str]:
        """List those of these keys that are given."""
        own = {name: getattr(self, name) for name in ("rate", "tolerance", "lidar_height")}
        keys = own | {f"bag.{name}": value for name, value in vars(self.bag).items()}
        return [name for name, value in keys.items() if value is not None]
