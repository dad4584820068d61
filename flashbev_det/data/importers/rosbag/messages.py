"""The points and the pixels of ROS's messages become the files of a dataset."""

import io
import re

import cv2
import numpy as np
from PIL import Image

from flashbev_det.core.errors import UserError, require
from flashbev_det.data.importers.rosbag.storage import Message
from flashbev_det.data.sensors.scan_formats import Fields, lidar_fields

# PointField's types, by their numbers.
_NUMBERS = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))

# For each encoding, its numbers in a pixel, and OpenCV's conversion to BGR if it needs one. OpenCV names a
# Bayer pattern from the second pixel of its second row, and ROS from the first of the first.
_COLOURS: dict[str, tuple[int, int | None]] = {
    "mono": (1, None),
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2BGR),
}
_PLANAR = {"nv12": cv2.COLOR_YUV2BGR_NV12, "nv21": cv2.COLOR_YUV2BGR_NV21}
_ENCODINGS = {
    **{f"{name}{bits}": colours for name, colours in _COLOURS.items() for bits in (8, 16)},
    **dict.fromkeys(("yuv422", "uyvy"), (2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), (2, cv2.COLOR_YUV2BGR_YUY2)),
    **{name: (1, conversion) for name, conversion in _PLANAR.items()},
    "8uc1": _COLOURS["mono"],  # cv_bridge calls OpenCV's own images so, unless it is told their encoding.
    "8uc3": _COLOURS["bgr"],
}
_STARTS = {b"\xff\xd8\xff": ".jpg", b"\x89PNG": ".png"}
_JPEG = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)


def cloud_fields(cloud: Message) -> Fields:
    """Give each field (P,) of a PointCloud2 that has one number a point, by its name in lower case."""
    height = cloud.height
    width = cloud.width
    step = cloud.point_step
    # Some drivers leave row_step at 0, or give a single row a wrong one.
    row_step = max(cloud.row_step, width * step) if height > 1 else width * step
    needed = (height - 1) * row_step + width * step if height and width else 0
    require(
        needed <= len(cloud.data), f"a cloud of {width} x {height} points has only {len(cloud.data)} bytes"
    )
    fields = {}
    for field in cloud.fields:
        if field.count <= 1 and field.datatype in _NUMBERS:
            dtype = np.dtype(_NUMBERS[field.datatype]).newbyteorder(">" if cloud.is_bigendian else "<")
            require(field.offset + dtype.itemsize <= step, f"the field {field.name} lies outside its point")
            values = np.empty(0, dtype)
            if needed:
                values = np.ndarray((height, width), dtype, cloud.data, field.offset, (row_step, step))
            fields[field.name.lower()] = values.reshape(-1)
    return fields


def check_cloud(cloud: Message) -> None:
    """Refuse a cloud that lacks some of its bytes, or its coordinates. An empty one needs no fields."""
    if cloud.width * cloud.height:
        lidar_fields(cloud_fields(cloud))


def lidar_points(cloud: Message) -> np.ndarray:
    """Give a scan's x, y, z and any intensity (P, 3 or 4), without the rays that returned nothing."""
    if not cloud.width * cloud.height:
        return np.empty((0, 3), np.float32)
    columns = np.array(list(lidar_fields(cloud_fields(cloud)).values()), np.float32)
    is_return = np.isfinite(columns).all(0) & columns[:3].any(0)  # Drivers give the others NaN or zeros.
    return (columns if is_return.all() else columns.compress(is_return, axis=1)).T


def lidar_file(cloud: Message) -> bytes:
    points = lidar_points(cloud)
    return _npy(dict(zip(("x", "y", "z", "intensity"), points.T, strict=False)))


def radar_file(cloud: Message) -> bytes:
    """Encode all of a radar's fields, which are told apart as those of any radar's file."""
    return _npy(cloud_fields(cloud) or dict.fromkeys("xyz", np.empty(0, np.float32)))


def _npy(fields: Fields) -> bytes:
    dtype = np.dtype([(name, values.dtype) for name, values in fields.items()])
    np.save(file := io.BytesIO(), np.rec.fromarrays(list(fields.values()), dtype))
    return file.getvalue()


def encoding_of(image: Message) -> str:
    return image.format if hasattr(image, "format") else image.encoding


def image_format(image: Message) -> tuple[tuple[int, int], str]:
    """Give the width and height of an Image or a CompressedImage, and the ending of `image_file`."""
    if not hasattr(image, "format"):
        require(
            image.encoding.lower() in _ENCODINGS,
            f"its encoding {image.encoding} is not read; those are mono, rgb, bgr, rgba, bgra and bayer "
            "of 8 or 16 bits, yuv422, yuv422_yuy2, nv12 and nv21",
        )
        _raw_pixels(image)  # This refuses one that lacks some of its bytes.
        return (image.width, image.height), ".jpg"
    start = image.data[:4].tobytes()
    ending = next((ending for magic, ending in _STARTS.items() if start.startswith(magic)), None)
    if ending is None:
        require(start, "an image is empty")
        raise UserError(f"its format {image.format} is not read; those are JPEG and PNG")
    try:
        with Image.open(io.BytesIO(image.data)) as opened:
            return opened.size, ending if _is_finished(image.format, opened) else ".jpg"
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"an image is damaged: {error}") from error


def image_file(image: Message) -> bytes:
    """Give an image's file, which is the message's own if that shows the true colours, and else a JPEG."""
    if not hasattr(image, "format"):
        return _jpeg(_raw_pixels(image), _ENCODINGS[image.encoding.lower()][1])
    with Image.open(io.BytesIO(image.data)) as opened:
        if _is_finished(image.format, opened):
            return image.data.tobytes()
    pixels = cv2.imdecode(image.data, cv2.IMREAD_UNCHANGED)
    require(pixels is not None, "an image is damaged")
    return _jpeg(pixels, _conversion(image.format, is_grey=pixels.ndim == 2))


def _is_finished(stated: str, image: Image.Image) -> bool:
    """Tell whether a compressed image serves as it is. ROS pays no heed to an EXIF orientation."""
    is_deep = image.mode.startswith("I")
    return not is_deep and "exif" not in image.info and _conversion(stated, is_grey=image.mode == "L") is None


def _conversion(stated: str, *, is_grey: bool) -> int | None:
    """Give what a decoded image still needs, by a format such as `bayer_rggb8; jpeg compressed mono8`."""
    if is_grey:
        pattern = re.match(r"bayer_[rgb]{4}", stated)
        return _COLOURS[pattern[0]][1] if pattern and pattern[0] in _COLOURS else None
    # image_transport hands its pixels to OpenCV in the order that it names, and OpenCV takes that for BGR.
    return cv2.COLOR_RGB2BGR if "compressed rgb" in stated else None


def _raw_pixels(image: Message) -> np.ndarray:
    encoding = image.encoding.lower()
    channels = _ENCODINGS[encoding][0]
    dtype = np.dtype((">u2" if image.is_bigendian else "<u2") if encoding.endswith("16") else "u1")
    rows = image.height * 3 // 2 if encoding in _PLANAR else image.height
    length = image.width * channels * dtype.itemsize
    step = max(image.step, length)
    require(
        rows * step <= len(image.data),
        f"an image of {image.width} x {image.height} in {image.encoding} has only {len(image.data)} bytes",
    )
    strides = step, channels * dtype.itemsize, dtype.itemsize
    return np.ndarray((rows, image.width, channels), dtype, image.data, 0, strides)


def _jpeg(pixels: np.ndarray, conversion: int | None) -> bytes:
    pixels = np.ascontiguousarray(pixels if pixels.itemsize == 1 else pixels >> 8, np.uint8)
    try:
        coloured = pixels if conversion is None else cv2.cvtColor(pixels, conversion)
        return cv2.imencode(".jpg", coloured, _JPEG)[1].tobytes()
    except cv2.error as error:
        raise UserError("an image's size does not suit its encoding") from error
