"""Tables as spreadsheets save them give the same recordings, or an error with the file, line and cause."""

import re
import unicodedata

import numpy as np
import pytest

from flashbev_det.core.errors import UserError
from flashbev_det.data.importers.folder import read_folder
from flashbev_det.data.importers.names import FrameNames


def content(source):
    recordings = read_folder(source)
    boxes = recordings.boxes
    frames = [(f.name, f.scene, f.microseconds, f.global_from_ego.tolist()) for f in recordings.frames]
    return frames, sorted(
        map(str, zip(boxes.frame, boxes.category, boxes.track, boxes.cuboids.flat(), strict=True))
    )


def by_row(change):
    return lambda text: "\n".join(",".join(change(line.split(","))) for line in text.splitlines())


def german(text):
    return text.replace(",", ";").replace(".", ",")


SAVED = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac": lambda text: unicodedata.normalize("NFD", text).replace("\n", "\r"),
    "unicode_text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "german": german,
    "thousands": lambda text: re.sub(r"(?<=;)(-?[12])(\d{3},)", r"\1.\2", german(text)),
    "quoted_commas": by_row(lambda cells: [f'"{cell.replace(".", ",")}"' for cell in cells]),
    "title": lambda text: "sep=,\nFrames, exported\n\n" + text + ",,,\n\n",
    "lost_zeros": lambda text: re.sub(r"(?m)^0+", "", text),
    "floats": lambda text: re.sub(r"(?m)^0+(\d+)", r"\1.0", text).replace(",7\n", ",7.0\n"),
    "reordered": by_row(lambda cells: [*cells[::-1], "note"]),
    "index": lambda text: "\n".join(f"{n or ''},{line}" for n, line in enumerate(text.splitlines())),
    "typed": lambda text: text.replace(",", " , ").replace("frame", "# Frame").replace(" z ", "Z [m]"),
    "web": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").replace("-", "\N{MINUS SIGN}"),
    "joined": lambda text: text.replace("0010", text.splitlines()[0] + "\n0010"),
    "sorted": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    "other_names": lambda text: text.replace(",track", ",Track ID").replace(
        ",scene,timestamp", ",scene_name,timestamps"
    ),
    "no_value": lambda text: text.replace(",,,", ",NaN,#N/A,").replace("0.5,\n", "0.5,-1\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_recordings(source, name):
    want = content(source)
    for file in source.glob("*.csv"):
        saved = SAVED[name](file.read_text("utf-8"))
        file.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    assert content(source) == want


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("boxes", ",yaw", ",yaw (deg)", "line 1: the header has no column yaw"),
        ("boxes", ",vx", ",x", "line 1: the column x stands twice"),
        ("boxes", "13.5", "13,5", "line 4: it has 13 values, but the header has 12"),
        ("boxes", "13.5,", "", "line 4: it has 11 values"),
        ("boxes", "13.5", "13.5 m", "line 4: x is 13.5 m, but it must be a number"),
        ("boxes", "13.5", '"13,500"', "line 4: x is 13,500, but that may be thousands or a fraction"),
        ("boxes", "13.5", "inf", "line 4: x is inf"),
        ("boxes", "13.5", "", "line 4: x is empty"),
        ("boxes", "0009,f", '0009,"f', "line 4: it is not valid CSV"),
        ("boxes", "3.1,", "177.6,", "line 5: yaw is 177.6, but it must be in radians"),
        ("boxes", "0.7,", "0,", "line 3: width is 0, but it must be positive"),
        ("boxes", "2,0.5,", "2,,", "line 3: vy is empty, but a velocity needs both"),
        ("boxes", "vélo cargo", "", "line 3: class is empty"),
        ("boxes", "é", "\udce9", "line 3: it is not Unicode text; save it as UTF-8"),
        ("boxes", "0009", "\0", "has zero bytes"),
        ("boxes", "0009", "0011", "line 4: no sensor has a file of the frame 0011"),
        ("boxes", "0009", "1.7E+15", "line 4: .* a spreadsheet has rounded it"),
        ("frames", "0009", "8", "line 3: the frame 0008 is also on line 2"),
        ("frames", "0.75,1204", "0.25,1204", "line 3: its timestamp is also that of line 2"),
        ("frames", "0009,yard", "0009,Yard", "line 3: the scene Yard 9 is also written yard 9"),
        ("frames", "0.5,1,0", "0.5,90,0", "line 4: rotation must be a unit quaternion"),
        ("frames", ",qw", ",w", "has x, y, z, qx, qy, qz, so it needs qw"),
    ],
)
def test_a_fault_is_named(source, file, old, new, message):
    path = source / f"{file}.csv"
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8", "surrogateescape")
    with pytest.raises(UserError, match=rf"{file}\.csv,? {message}"):
        read_folder(source)


@pytest.mark.parametrize("start", [0, 1500, 1_700_000_000])
@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("interval", [0.04, 0.5, 5])
def test_timestamps_in_any_unit(source, start, per_second, interval):
    rows = [f"{8 + n},{(start + n * interval) * per_second}" for n in range(3)]
    (source / "frames.csv").write_text("\n".join(["frame,timestamp", *rows]))
    got = [frame.microseconds for frame in read_folder(source).frames]
    assert got == (start * 10**6 + np.arange(3) * round(interval * 10**6)).tolist()


@pytest.mark.parametrize("step", [10, 30, 300])
def test_timestamps_that_fit_two_units_must_name_theirs(source, step):
    def interval(column):
        (source / "frames.csv").write_text(f"frame,{column}\n8,0\n9,{step}")
        return read_folder(source).frames[1].microseconds

    with pytest.raises(
        UserError, match=r"or milliseconds; in frames\.csv, call the column timestamp_s or timestamp_ms"
    ):
        interval("timestamp")
    assert (interval("timestamp_s"), interval("Timestamp (ms)")) == (step * 10**6, step * 10**3)


def test_a_frames_number_is_never_guessed():
    assert FrameNames(["001000", "002000"]).find("1,000", "") == "001000"
    assert FrameNames(["17.250"]).find("17,25", "") == "17.250"
    for names, cell in ((["0001", "1000"], "1.000"), (["01", "001"], "1")):
        with pytest.raises(UserError, match="could be"):
            FrameNames(names).find(cell, "")
