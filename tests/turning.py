"""A vehicle circles at 20 m/s past a post, and what its sensors see is worked out in closed form."""

import io

import bags
import numpy as np
import yaml
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation

SPEED = 20.0
TURN = 0.5  # Radians a second.
POST = np.array([330.0, -190.0, 1.0])  # In the world.
SIZE = (320, 240)
K = np.array([[200.0, 0, 160], [0, 200, 120], [0, 0, 1]])
# Seconds by which each sensor follows the roof's LiDAR, and its mount as x, y, z and yaw.
OFFSETS = {"roof": 0, "corner": 0.041, "front": -0.033, "nose": 0.017}
MOUNTS = {
    "roof": (1, 0, 1.9, 0.3),
    "corner": (3, 0.8, 0.6, -2),
    "front": (1.7, 0, 1.5, 0.1),
    "nose": (3.5, 0, 0.5, 0.2),
}
OPTICAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


def placed(x, y, z, yaw):
    cos, sin = np.cos(yaw), np.sin(yaw)
    return np.array([[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, z], [0, 0, 0, 1]])


def vehicle(seconds):
    angle = TURN * seconds
    return placed(300 + SPEED / TURN * np.sin(angle), -200 + SPEED / TURN * (1 - np.cos(angle)), 0, angle)


def seen(sensor, seconds, points):
    """Give the world's points (P, 3) in a sensor's body frame, or with None in the vehicle's."""
    pose = vehicle(seconds) @ (placed(*MOUNTS[sensor]) if sensor else np.eye(4))
    return (np.atleast_2d(points) - pose[:3, 3]) @ pose[:3, :3]


def scan(sensor, seconds):
    """The first 20 points are within 5 cm of the post, and have the intensity 200. The rest is ground."""
    rng = np.random.default_rng(0)
    ground = np.column_stack([rng.uniform(-20, 20, (400, 2)) + vehicle(seconds)[:2, 3], np.zeros(400)])
    points = seen(sensor, seconds, np.vstack([POST + rng.uniform(-0.05, 0.05, (20, 3)), ground]))
    return np.column_stack([points, [200] * 20 + [10] * 400])


def sweep(seconds):
    """The radar sees the post, which stands still, and measures how fast its range changes."""
    before, after = (np.linalg.norm(seen("nose", seconds + step, POST)) for step in (-1e-5, 1e-5))
    row = [*seen("nose", seconds, POST)[0], (after - before) / 2e-5, 12]
    return np.rec.fromarrays(np.float32([row]).T, names="x,y,z,doppler,rcs")


def pixel(seconds):
    forward, left, up = seen("front", seconds, POST)[0]
    return np.array([160 - 200 * left / forward, 120 - 200 * up / forward])


def picture(seconds):
    """Give a PNG file with a white spot on the post."""
    drawn = Image.new("RGB", SIZE)
    centre = pixel(seconds).round()
    ImageDraw.Draw(drawn).rectangle([*(centre - 1), *(centre + 1)], "white")
    drawn.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def nanoseconds(seconds):
    return bags.START + round(seconds * 1e9)


def entries(frames=6, sensors=tuple(OFFSETS), poses="tf", base="base_link", first=0):
    """Give a log at 10 Hz, whose poses come at 8 Hz and so never at a sensor's time."""
    mounts = {(base, name): placed(*MOUNTS[name]) for name in sensors} | {("front", "front_optical"): OPTICAL}
    log = [bags.transforms("/tf_static", nanoseconds(first / 10 - 0.2), mounts)]
    for seconds in np.arange(first / 10 - 0.11, (first + frames) / 10 + 0.1, 0.125):
        if poses == "tf":
            log.append(bags.transforms("/tf", nanoseconds(seconds), {("odom", base): vehicle(seconds)}))
        elif poses:
            log.append(bags.odometry(poses, nanoseconds(seconds), "odom", base, vehicle(seconds)))
    for frame in range(first, first + frames):
        for name in sensors:
            seconds = frame / 10 + OFFSETS[name]
            time = nanoseconds(seconds)
            if name == "front":
                log.append(bags.camera_info("/front/camera_info", time, "front_optical", SIZE, K))
                log.append(
                    bags.compressed(
                        "/front/image_raw/compressed", time, "front_optical", picture(seconds), "png"
                    )
                )
            else:
                points = (
                    sweep(seconds)
                    if name == "nose"
                    else scan(name, seconds)[: None if name == "roof" else 300]
                )
                log.append(bags.cloud(f"/{name}/points", time, name, points))
    return log


def write_labels(path, frames, category="post", name=lambda seconds: nanoseconds(seconds) // 1000):
    """Write a `boxes.csv` with a box of 30 cm around the post in these frames."""
    rows = ["frame,class,x,y,z,length,width,height,yaw"]
    for frame in frames:
        x, y, z = seen(None, frame / 10, POST)[0]
        rows.append(f"{name(frame / 10)},{category},{x},{y},{z},0.3,0.3,0.3,0")
    path.write_text("\n".join(rows))
    return path


def check_geometry(index, pixels=0.8):
    """Check that every sensor of every frame puts the post where it is in the world."""
    frames = index.keyframes
    for sample in range(len(frames)):
        points = index.read_scan(sample)
        pose = index.scans.global_from_lidar[frames.scan[sample]]
        post = points[points[:, 3] == 200, :3] @ pose[:3, :3].T + pose[:3, 3]
        assert len(post) == 20 * index.scans.lidar_count
        assert np.abs(post - POST).max() < 0.052
        for camera, file in enumerate(frames.image_file[sample]):
            spot = np.argwhere(np.asarray(Image.open(index.root / file.decode()))[..., 0] > 128).mean(0)[::-1]
            projected = (
                frames.intrinsics[sample, camera]
                @ (np.linalg.inv(frames.global_from_camera[sample, camera]) @ [*POST, 1])[:3]
            )
            assert np.abs(projected[:2] / projected[2] - spot).max() < pixels


def write_folder(
    folder, name=lambda seconds: str(nanoseconds(seconds)), frames=6, sensors=("roof", "corner", "front")
):
    """Write the drive in the folder format, with each file named by its own time, and the roof's poses."""

    def entry(sensor):
        pose = placed(*MOUNTS[sensor]) @ (OPTICAL if sensor == "front" else np.eye(4))
        rotation = np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1)
        return {"name": sensor, "translation": pose[:3, 3].tolist(), "rotation": rotation.tolist()}

    for sensor in sensors:
        (folder / sensor).mkdir(parents=True)
        for seconds in np.arange(frames) / 10 + OFFSETS[sensor]:
            if sensor == "front":
                (folder / sensor / f"{name(seconds)}.png").write_bytes(picture(seconds))
            else:
                points = sweep(seconds) if sensor == "nose" else scan(sensor, seconds)
                np.save(folder / sensor / f"{name(seconds)}.npy", points)
    rig = {
        "cameras": [entry("front") | {"intrinsic": K.tolist()}],
        "lidars": [entry(each) for each in sensors if each not in ("front", "nose")],
        "radars": [entry(each) for each in sensors if each == "nose"],
    }
    (folder / "rig.yaml").write_text(yaml.safe_dump(rig))
    rows = ["frame,x,y,z,qw,qx,qy,qz"]
    for seconds in np.arange(frames) / 10:
        half = TURN * seconds / 2
        rows.append(
            ",".join(map(str, [name(seconds), *vehicle(seconds)[:3, 3], np.cos(half), 0, 0, np.sin(half)]))
        )
    (folder / "frames.csv").write_text("\n".join(rows))
    return folder
