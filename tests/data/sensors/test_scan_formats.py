"""PCD, PLY and NPY scans give the same points as bare numbers. The files are put together here by hand."""

import io
import struct

import numpy as np
import pytest
from helpers import edit_table, read_json, writable_copy

from flashbev_det.core.errors import UserError
from flashbev_det.data.sensors.lidar import ScanLayout, read_scan

RNG = np.random.default_rng(0)
POINTS = np.column_stack([RNG.uniform(-40, 40, (300, 3)), RNG.integers(256, size=300)]).astype(np.float32)
USUAL = "x:f4 y:f4 z:f4 intensity:f4"
PLY_TYPES = {"f4": "float", "f8": "double", "u1": "uchar", "u2": "ushort"}


def records(points, fields, order="<"):
    """Fields other than x, y, z and the last are filled with 7."""
    pairs = [each.split(":") for each in fields.split()]
    table = np.full(len(points), 7, [(name, order + kind) for name, kind in pairs])
    for name, values in zip(["x", "y", "z", pairs[-1][0]], points.T, strict=True):
        table[name] = values
    return table


def as_text(table, gap=" ", end="\n"):
    return "".join(gap.join(map(repr, row)) + end for row in table.tolist()).encode()


def pcd(points, encoding, fields=USUAL, **text):
    table = records(points, fields)
    kinds = [table.dtype[name] for name in table.dtype.names]
    header = (
        f"# .PCD v0.7 - Point Cloud Data file format\nVERSION 0.7\nFIELDS {' '.join(table.dtype.names)}\n"
        f"SIZE {' '.join(str(k.itemsize) for k in kinds)}\nTYPE {' '.join(k.kind.upper() for k in kinds)}\n"
        f"COUNT{' 1' * len(kinds)}\nWIDTH {len(table)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\n"
        f"POINTS {len(table)}\nDATA {encoding}\n"
    ).encode()
    if encoding != "binary_compressed":
        return header + (as_text(table, **text) if encoding == "ascii" else table.tobytes())
    # Field after field, as LZF's literal runs: each is a length less one, and up to 32 bytes.
    plain = b"".join(table[name].tobytes() for name in table.dtype.names)
    runs = [plain[start : start + 32] for start in range(0, len(plain), 32)]
    packed = b"".join(bytes([len(run) - 1]) + run for run in runs)
    return header + struct.pack("<II", len(packed), len(plain)) + packed


def ply(points, encoding, fields=USUAL, more=""):
    table = records(points, fields, ">" if "big" in encoding else "<")
    properties = "".join(f"property {PLY_TYPES[f[-2:]]} {f[:-3]}\n" for f in fields.split())
    header = f"ply\nformat {encoding} 1.0\ncomment a scan\nelement vertex {len(table)}\n{properties}{more}"
    return f"{header}end_header\n".encode() + (as_text(table) if encoding == "ascii" else table.tobytes())


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def with_empty_padding(content):
    for line in (b"FIELDS _", b"SIZE 1", b"TYPE U", b"COUNT 0"):
        content = content.replace(line.split()[0], line, 1)
    return content


PCL_ELEMENTS = "element face 0\nelement camera 1\nproperty float view_px\nproperty int viewportx\n"
MIXED = "x:f8 y:f8 z:f8 ring:u2 reflectivity:u1"
NO_FACES = "element face 0\nproperty list uchar int vertex_indices\n"
WRITERS = {
    "pcd_ascii": lambda points: pcd(points, "ascii"),
    "pcd_windows": lambda points: pcd(points, "ascii", gap=" \t", end=" \n").replace(b"\n", b"\r\n"),
    "pcd_binary": lambda points: pcd(points, "binary"),
    "pcd_padded": lambda points: pcd(points, "binary", "x:f4 y:f4 z:f4 _:u1 intensity:f4") + bytes(4000),
    "pcd_no_count": lambda points: pcd(points, "binary", MIXED).replace(b"COUNT 1 1 1 1 1\n", b""),
    "pcd_empty_padding": lambda points: with_empty_padding(pcd(points, "binary")),
    "pcd_compressed": lambda points: pcd(points, "binary_compressed", MIXED),
    "ply_ascii": lambda points: ply(points, "ascii", "x:f4 y:f4 z:f4 scalar_Intensity:f4"),
    "ply_windows": lambda points: ply(points, "ascii", MIXED, NO_FACES).replace(b"\n", b"\r\n"),
    "ply_little": lambda points: ply(points, "binary_little_endian", MIXED, NO_FACES),
    "ply_pcl": lambda points: ply(points, "binary_little_endian", more=PCL_ELEMENTS) + bytes(8),
    "ply_big": lambda points: ply(points, "binary_big_endian"),
    "npy": npy,
    "npy_wide": lambda points: npy(np.asfortranarray(np.pad(points, [(0, 0), (0, 3)]), ">f8")),
    "npy_organised": lambda points: npy(points[None]),
    "npy_named": lambda points: npy(records(points, MIXED)),
}


@pytest.fixture
def read(tmp_path):
    def read(content, *layout):
        (tmp_path / "scan").write_bytes(content)
        return read_scan(tmp_path / "scan", *layout)

    return read


@pytest.mark.parametrize("name", ["pcd_ascii", "pcd_windows", "ply_ascii", "ply_windows"])
def test_a_byte_order_mark_changes_nothing(read, name):
    marked = WRITERS[name](POINTS).decode().encode("utf-8-sig")
    np.testing.assert_array_equal(read(marked)[:, :4], POINTS)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_points(read, name):
    for count in (300, 1, 0):
        np.testing.assert_array_equal(
            read(WRITERS[name](POINTS[:count])), np.pad(POINTS[:count], [(0, 0), (0, 1)])
        )
    gaps = POINTS.copy()
    gaps[::3, :3] = np.nan
    np.testing.assert_array_equal(read(WRITERS[name](gaps))[:, :4], np.delete(POINTS, np.s_[::3], 0))
    with pytest.raises(UserError, match="must be in metres"):
        read(WRITERS[name](POINTS * [1000, 1000, 1000, 1]))


@pytest.mark.parametrize("name", sorted(set(WRITERS) - {"pcd_padded"}))
def test_a_file_that_is_cut_off_is_refused(read, name):
    content = WRITERS[name](POINTS)
    at_a_row = [content.rfind(b"\n", 0, -200) + 1, len(content) - 16 * 27]
    for length in [
        *range(8, 250, 7),
        *at_a_row,
        *np.random.default_rng(1).integers(250, len(content) - 99, 9),
    ]:
        with pytest.raises(UserError, match=r"the (PCD|PLY|NPY) scan \S+ cannot be used"):
            read(content[:length])


@pytest.mark.parametrize("ending", ["pcd", "ply", "npy"])
def test_a_file_that_was_never_written_is_no_empty_scan(tmp_path, ending):
    (path := tmp_path / f"0.{ending}").touch()
    with pytest.raises(UserError, match="an empty file"):
        read_scan(path)


def test_the_columns_of_an_array(read):
    assert not read(npy(POINTS[:, :3]))[:, 3].any()
    layout = ScanLayout(("intensity", "x", "y", "z"))
    np.testing.assert_array_equal(read(npy(np.roll(POINTS, 1, 1)), layout)[:, :4], POINTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(POINTS.T), r"its shape is \(4, 300\)"),
        (npy(POINTS.astype(object)), "allow_pickle=False"),
        (npy(POINTS.astype(str)), "its x must be one number a point"),
        (pcd(POINTS, "binary").replace(b"x y z", b"u v w"), "needs the fields x, y and z, but has u, v, w"),
        (pcd(POINTS, "binary").replace(b"POINTS 300", b"POINTS 3000000000"), "header states 3000000000"),
        (pcd(POINTS, "binary").replace(b"COUNT 1", b"COUNT 1000000000"), "COUNT gives a point over"),
        (npy(0 * POINTS), "all its points are zero"),
        (bytes(2000), "all its points are zero"),
    ],
    ids=["transposed", "pickle", "text", "no_axes", "huge", "huge_count", "zeros", "bare_zeros"],
)
def test_other_content_is_explained(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_dataset_and_a_frame_file_may_name_them(cli, checkpoints, world, tmp_path):
    root, writers = writable_copy(world, tmp_path / "root"), ["pcd_compressed", "ply_big", "npy"]

    def convert(captures):
        for number, capture in enumerate(each for each in captures if each["filename"].endswith(".bin")):
            points, writer = np.fromfile(root / capture["filename"], "f4").reshape(-1, 5), writers[number % 3]
            capture["filename"] += f".{writer[:3]}"
            (root / capture["filename"]).write_bytes(WRITERS[writer](points[:, :4]))

    def boxes(choice):
        cli("predict", f"checkpoint={checkpoints['lidar']}", choice, "pictures=false", "output_dir=out")
        return read_json(tmp_path / "out/detections.json")["frames"][0]["boxes"]

    edit_table(root / "v1.0-trainval", "sample_data", convert)
    cli("check", f"data.root={root}")
    assert boxes(f"data.root={root}") == boxes(f"data.root={world}") != []
    scan = min(root.glob("samples/*/*.pcd"))
    for name, file in (("pcd", scan), ("bin", scan.with_suffix(""))):
        (tmp_path / f"{name}.yaml").write_text(f"points: {file}")
    assert boxes("frame=pcd.yaml") == boxes("frame=bin.yaml") != []
