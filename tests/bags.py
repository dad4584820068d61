"""Bags are written here without rosbags, which reads them.

The MCAP project's libraries serialize the messages and write MCAP files. ROS 1's container is written from
its specification, and ROS 2's SQLite tables with the standard library. A message is a dictionary in ROS 2's
spelling, and an entry is a topic, a type, a message and the nanosecond at which it is logged.
"""

import bz2
import io
import sqlite3
import struct
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import yaml
from mcap.writer import CompressionType
from mcap_ros1._vendor.genpy import Time, dynamic
from mcap_ros1.writer import Writer as Ros1Writer
from mcap_ros2._dynamic import serialize_dynamic
from mcap_ros2.writer import Writer as Ros2Writer
from scipy.spatial.transform import Rotation

START = 1_700_000_000 * 10**9
CONTAINERS = ("ros2.mcap", "ros1.mcap", "ros1.bag", "ros2.db3", "sqlite3_folder", "mcap_folder")

_FIELDS = {
    "sensor_msgs/PointCloud2": "std_msgs/Header header, uint32 height, uint32 width, "
    "sensor_msgs/PointField[] fields, bool is_bigendian, uint32 point_step, uint32 row_step, "
    "uint8[] data, bool is_dense",
    "sensor_msgs/PointField": "string name, uint32 offset, uint8 datatype, uint32 count",
    "sensor_msgs/Image": "std_msgs/Header header, uint32 height, uint32 width, string encoding, "
    "uint8 is_bigendian, uint32 step, uint8[] data",
    "sensor_msgs/CompressedImage": "std_msgs/Header header, string format, uint8[] data",
    "sensor_msgs/CameraInfo": "std_msgs/Header header, uint32 height, uint32 width, string distortion_model, "
    "float64[] d, float64[9] k, float64[9] r, float64[12] p, uint32 binning_x, uint32 binning_y, "
    "sensor_msgs/RegionOfInterest roi",
    "sensor_msgs/RegionOfInterest": "uint32 x_offset, uint32 y_offset, uint32 height, uint32 width, "
    "bool do_rectify",
    "tf2_msgs/TFMessage": "geometry_msgs/TransformStamped[] transforms",
    "geometry_msgs/TransformStamped": "std_msgs/Header header, string child_frame_id, "
    "geometry_msgs/Transform transform",
    "geometry_msgs/Transform": "geometry_msgs/Vector3 translation, geometry_msgs/Quaternion rotation",
    "geometry_msgs/Vector3": "float64 x, float64 y, float64 z",
    "geometry_msgs/Point": "float64 x, float64 y, float64 z",
    "geometry_msgs/Quaternion": "float64 x, float64 y, float64 z, float64 w",
    "nav_msgs/Odometry": "std_msgs/Header header, string child_frame_id, "
    "geometry_msgs/PoseWithCovariance pose, geometry_msgs/TwistWithCovariance twist",
    "geometry_msgs/PoseWithCovariance": "geometry_msgs/Pose pose, float64[36] covariance",
    "geometry_msgs/Pose": "geometry_msgs/Point position, geometry_msgs/Quaternion orientation",
    "geometry_msgs/TwistWithCovariance": "geometry_msgs/Twist twist, float64[36] covariance",
    "geometry_msgs/Twist": "geometry_msgs/Vector3 linear, geometry_msgs/Vector3 angular",
    "std_msgs/Header": "builtin_interfaces/Time stamp, string frame_id",
    "std_msgs/String": "string data",
    "builtin_interfaces/Time": "int32 sec, uint32 nanosec",
}  # fmt: skip
_ROS1_FIELDS = _FIELDS | {"std_msgs/Header": "uint32 seq, time stamp, string frame_id"}
_DATATYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]
_DELAY = 30_000_000  # Nanoseconds from a message's stamp until it is logged.


def header(time, frame):
    return {"stamp": {"sec": int(time) // 10**9, "nanosec": int(time) % 10**9}, "frame_id": frame}


def cloud(topic, time, frame, points, *, row_padding=0):
    """`points` are rows of x, y, z and intensity, or records (H, W) or (W,) of any layout and byte order."""
    if not points.dtype.names:
        points = np.rec.fromarrays(
            points.T.astype("<f4"), names=["x", "y", "z", "intensity"][: points.shape[1]]
        )
    rows = np.atleast_2d(points)
    fields = [
        {
            "name": name,
            "offset": offset,
            "datatype": _DATATYPES.index(kind.base.str[1:]) + 1,
            "count": kind.itemsize // kind.base.itemsize,
        }
        for name, (kind, offset) in rows.dtype.fields.items()
    ]
    message = {
        "header": header(time, frame),
        "height": rows.shape[0],
        "width": rows.shape[1],
        "fields": fields,
        "is_bigendian": rows.dtype["x"].byteorder == ">",
        "point_step": rows.itemsize,
        "row_step": rows.shape[1] * rows.itemsize + row_padding,
        "data": b"".join(row.tobytes() + b"\xff" * row_padding for row in rows),
        "is_dense": False,
    }
    return topic, "sensor_msgs/PointCloud2", message, time + _DELAY


def image(topic, time, frame, pixels, encoding, *, padding=0, height=None):
    message = {
        "header": header(time, frame),
        "height": height or len(pixels),
        "width": pixels.shape[1],
        "encoding": encoding,
        "is_bigendian": int(pixels.dtype.byteorder == ">"),
        "step": pixels[0].nbytes + padding,
        "data": b"".join(row.tobytes() + b"\xff" * padding for row in pixels),
    }
    return topic, "sensor_msgs/Image", message, time + _DELAY


def compressed(topic, time, frame, content, stated="rgb8; jpeg compressed bgr8"):
    message = {"header": header(time, frame), "format": stated, "data": content}
    return topic, "sensor_msgs/CompressedImage", message, time + _DELAY


def camera_info(
    topic, time, frame, size, k, *, d=(0,) * 5, model="plumb_bob", r=None, p=None, binning=0, roi=(0,) * 4
):
    """`roi` is the window's left, top, width and height."""
    message = {
        "header": header(time, frame),
        "width": size[0],
        "height": size[1],
        "distortion_model": model,
        "d": _floats(d),
        "k": _floats(k),
        "r": _floats(np.eye(3) if r is None else r),
        "p": _floats(np.column_stack([k, np.zeros(3)]) if p is None else p),
        "binning_x": binning,
        "binning_y": binning,
        "roi": dict(zip(("x_offset", "y_offset", "width", "height"), roi, strict=True), do_rectify=False),
    }
    return topic, "sensor_msgs/CameraInfo", message, time + _DELAY


def transforms(topic, time, poses):
    """`poses` has a (4, 4) for each pair of a parent and a child."""
    entries = []
    for (parent, child), pose in poses.items():
        transform = dict(zip(("translation", "rotation"), _pose(pose), strict=True))
        entries.append({"header": header(time, parent), "child_frame_id": child, "transform": transform})
    return topic, "tf2_msgs/TFMessage", {"transforms": entries}, time + _DELAY


def odometry(topic, time, parent, child, pose):
    still = dict.fromkeys("xyz", 0.0)
    message = {
        "header": header(time, parent),
        "child_frame_id": child,
        "pose": {
            "pose": dict(zip(("position", "orientation"), _pose(pose), strict=True)),
            "covariance": [0.0] * 36,
        },
        "twist": {"twist": {"linear": still, "angular": still}, "covariance": [0.0] * 36},
    }
    return topic, "nav_msgs/Odometry", message, time + _DELAY


def _floats(values):
    return np.ravel(values).astype(float).tolist()


def _pose(matrix):
    rotation = Rotation.from_matrix(matrix[:3, :3]).as_quat()
    return dict(zip("xyz", _floats(matrix[:3, 3]), strict=True)), dict(
        zip("xyzw", _floats(rotation), strict=True)
    )


def write_bag(path, entries, *, compression="none", chunk_size=2**16):
    """Write a bag of the kind that the end of `path` names, as in `CONTAINERS`, and return `path`.

    A list of entries is sorted by the time of logging, and any other iterable is written as it comes.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    entries = sorted(entries, key=lambda entry: entry[3]) if isinstance(entries, list) else entries
    if path.name.endswith("_folder"):
        _write_folder(path, entries)
    elif path.suffix == ".db3":
        _write_sqlite(path, entries)
    elif path.suffix == ".bag":
        _write_ros1(path, entries, compression)
    else:
        is_ros1 = path.name.endswith("ros1.mcap")
        with path.open("wb") as file:
            writer = (Ros1Writer if is_ros1 else Ros2Writer)(
                file, chunk_size, CompressionType[compression.upper()]
            )
            schema = cache(lambda kind: writer.register_msgdef(_ros2_name(kind), _definition(kind, _FIELDS)))
            for topic, kind, message, logged in entries:
                content = [_ros1_message(kind, message)] if is_ros1 else [schema(kind), message]
                writer.write_message(topic, *content, log_time=int(logged))
            writer.finish()
    return path


def _definition(kind, fields):
    """Give a type's definition, followed by those of the types that it uses."""
    used = [kind]
    for name in used:
        types = [field.split()[0].partition("[")[0] for field in fields[name].split(", ")]
        used += [each for each in dict.fromkeys(types) if each in fields and each not in used]
    texts = [f"MSG: {name}\n" * (name != kind) + fields[name].replace(", ", "\n") + "\n" for name in used]
    return f"\n{'=' * 80}\n".join(texts)


def _ros2_name(kind):
    return kind.replace("/", "/msg/")


@cache
def _ros1_classes(kind):
    return dynamic.generate_dynamic(kind, _definition(kind, _ROS1_FIELDS))


def _ros1_message(kind, message):
    classes = _ros1_classes(kind)

    def built(name, value):
        if name == "time":
            return Time(value["sec"], value["nanosec"])
        if name.endswith("[]") and name[:-2] in classes:
            return [built(name[:-2], each) for each in value]
        if name not in classes:
            return value
        types = dict(zip(classes[name].__slots__, classes[name]._slot_types, strict=True))
        return classes[name](**{key: built(types[key], each) for key, each in value.items()})

    return built(kind, message)


def _write_sqlite(path, entries):
    """Write the tables as ROS 2 Foxy does, which stores no definitions."""
    encoder = cache(lambda kind: serialize_dynamic(kind, _definition(kind, _FIELDS))[kind])
    topics = {}
    with closing(sqlite3.connect(path)) as database:
        database.executescript(
            "CREATE TABLE topics(id INTEGER PRIMARY KEY, name TEXT NOT NULL, type TEXT NOT NULL, "
            "serialization_format TEXT NOT NULL, offered_qos_profiles TEXT NOT NULL);"
            "CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id INTEGER NOT NULL, "
            "timestamp INTEGER NOT NULL, data BLOB NOT NULL);"
            "CREATE INDEX timestamp_idx ON messages (timestamp ASC);"
        )
        for topic, kind, message, logged in entries:
            if topic not in topics:
                topics[topic] = len(topics) + 1
                database.execute(
                    "INSERT INTO topics VALUES (?, ?, ?, 'cdr', '')", (len(topics), topic, _ros2_name(kind))
                )
            row = topics[topic], int(logged), encoder(kind)(message)
            database.execute("INSERT INTO messages VALUES (NULL, ?, ?, ?)", row)
        database.commit()


def _write_folder(path, entries):
    """Write a ROS 2 bag that its recorder has split into two files."""
    storage = "mcap" if path.name.endswith("mcap_folder") else "sqlite3"
    halves = entries[: len(entries) // 2], entries[len(entries) // 2 :]
    ending = {"mcap": "mcap", "sqlite3": "db3"}[storage]
    files = [write_bag(path / f"part_{number}.{ending}", half).name for number, half in enumerate(halves)]
    topics = [
        {
            "topic_metadata": {
                "name": topic,
                "type": _ros2_name(kind),
                "serialization_format": "cdr",
                "offered_qos_profiles": "",
            },
            "message_count": sum(entry[0] == topic for entry in entries),
        }
        for topic, kind in dict.fromkeys(entry[:2] for entry in entries)
    ]
    information = {
        "version": 4,
        "storage_identifier": storage,
        "relative_file_paths": files,
        "duration": {"nanoseconds": int(entries[-1][3] - entries[0][3])},
        "starting_time": {"nanoseconds_since_epoch": int(entries[0][3])},
        "message_count": len(entries),
        "topics_with_message_count": topics,
        "compression_format": "",
        "compression_mode": "",
    }
    (path / "metadata.yaml").write_text(yaml.safe_dump({"rosbag2_bagfile_information": information}))


def _write_ros1(path, entries, compression):
    """Write version 2.0 of ROS 1's format, with ten messages in a chunk."""

    def sized(content):
        return struct.pack("<I", len(content)) + content

    def packed(**fields):
        return b"".join(sized(f"{name}=".encode() + value) for name, value in fields.items())

    def record(op, data, **fields):
        return sized(packed(op=bytes([op]), **fields)) + sized(data)

    def u32(*numbers):
        return struct.pack(f"<{len(numbers)}I", *numbers)

    def start(index, connections, chunks):
        counts = {"conn_count": u32(connections), "chunk_count": u32(chunks)}
        return b"#ROSBAG V2.0\n" + record(3, b" " * 4000, index_pos=struct.pack("<Q", index), **counts)

    connections = {}  # By topic, the number and the record.
    summaries = []
    with path.open("wb") as file:
        file.write(start(0, 0, 0))
        for first in range(0, len(entries), 10):
            chunk = b""
            index = {}
            times = [u32(*divmod(int(entry[3]), 10**9)) for entry in entries[first : first + 10]]
            for (topic, kind, message, _), time in zip(entries[first : first + 10], times, strict=True):
                built = _ros1_message(kind, message)
                if topic not in connections:
                    number = u32(len(connections))
                    about = {"type": kind, "md5sum": built._md5sum, "message_definition": built._full_text}
                    data = packed(topic=topic.encode(), **{key: text.encode() for key, text in about.items()})
                    connections[topic] = number, record(7, data, conn=number, topic=topic.encode())
                    chunk += connections[topic][1]
                index.setdefault(connections[topic][0], []).append(time + u32(len(chunk)))
                built.serialize(content := io.BytesIO())
                chunk += record(2, content.getvalue(), conn=connections[topic][0], time=time)
            counts = b"".join(number + u32(len(places)) for number, places in index.items())
            span = {
                "chunk_pos": struct.pack("<Q", file.tell()),
                "start_time": times[0],
                "end_time": times[-1],
            }
            summaries.append(record(6, counts, ver=u32(1), count=u32(len(index)), **span))
            stored = bz2.compress(chunk) if compression == "bz2" else chunk
            file.write(record(5, stored, compression=compression.encode(), size=u32(len(chunk))))
            for number, places in index.items():
                file.write(record(4, b"".join(places), ver=u32(1), conn=number, count=u32(len(places))))
        index_position = file.tell()
        file.write(b"".join([*(each for _, each in connections.values()), *summaries]))
        file.seek(0)
        file.write(start(index_position, len(connections), len(summaries)))


def world_entries(world, scene=0, cameras=("CAM_FRONT", "CAM_BACK")):
    """Give a generated world's scene as a vehicle would log it, with each sensor at its own time.

    `base_link` is the world's ego frame, and a frame's name will be its sample's timestamp.
    """
    from nuscenes import NuScenes

    def matrix(record):
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_quat(np.roll(record["rotation"], -1)).as_matrix()
        pose[:3, 3] = record["translation"]
        return pose

    devkit = NuScenes("v1.0-trainval", str(world), verbose=False)
    samples = {each["token"] for each in devkit.sample if each["scene_token"] == devkit.scene[scene]["token"]}
    entries = []
    mounts = {}
    for record in devkit.sample_data:
        if (
            record["sample_token"] not in samples
            or not record["is_key_frame"]
            or record["channel"] not in ("LIDAR_TOP", *cameras)
        ):
            continue
        name = record["channel"].lower()
        time = 1000 * record["timestamp"]
        file = Path(world) / record["filename"]
        calibration = devkit.get("calibrated_sensor", record["calibrated_sensor_token"])
        mounts["base_link", name] = matrix(calibration)
        entries.append(
            transforms(
                "/tf", time, {("odom", "base_link"): matrix(devkit.get("ego_pose", record["ego_pose_token"]))}
            )
        )
        if record["channel"] in cameras:
            size = record["width"], record["height"]
            entries.append(
                camera_info(f"/{name}/camera_info", time, name, size, calibration["camera_intrinsic"])
            )
            entries.append(compressed(f"/{name}/image_raw/compressed", time, name, file.read_bytes()))
        else:
            entries.append(
                cloud(f"/{name}/points", time, name, np.fromfile(file, "<f4").reshape(-1, 5)[:, :4])
            )
    return [transforms("/tf_static", min(entry[3] for entry in entries) - _DELAY, mounts), *entries]
