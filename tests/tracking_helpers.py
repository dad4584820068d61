"""Submission files made from a dataset's tables, without the product's readers."""

import json
from pathlib import Path

from helpers import edit_table, read_json, writable_copy
from nuscenes.eval.tracking.utils import category_to_tracking_name

META = {"use_camera": False, "use_lidar": True, "use_radar": False, "use_map": False, "use_external": False}


def shortened(source, root, frames):
    """A copy of mini_val with the first `frames` samples of each scene, since the devkit is slow."""
    folder = writable_copy(source, root) / "v1.0-mini"
    samples, kept = sorted(read_json(folder / "sample.json"), key=lambda row: row["timestamp"]), set()

    def cut(scenes):
        for scene in scenes:
            own = [row["token"] for row in samples if row["scene_token"] == scene["token"]][:frames]
            scene["last_sample_token"] = own[-1]
            kept.update(own)

    def trim(rows):
        rows[:] = [row for row in rows if row.get("sample_token", row["token"]) in kept]
        tokens = {row["token"] for row in rows}
        for row in rows:
            row.update({side: "" for side in ("prev", "next") if row[side] not in tokens})

    edit_table(folder, "scene", cut)
    for table in ("sample", "sample_data", "sample_annotation"):
        edit_table(folder, table, trim)
    return root


def true_tracks(root, name_of=category_to_tracking_name, with_points=True):
    """By sample in order of time, the annotations as boxes of a tracking submission."""
    [folder] = root.glob("v1.0-*")
    categories = {row["token"]: row["name"] for row in read_json(folder / "category.json")}
    names = {
        r["token"]: name_of(categories[r["category_token"]]) for r in read_json(folder / "instance.json")
    }
    times = {row["token"]: row["timestamp"] / 1e6 for row in read_json(folder / "sample.json")}
    results = {token: [] for token in sorted(times, key=times.get)}
    rows = {row["token"]: row for row in read_json(folder / "sample_annotation.json")}
    for row in rows.values():
        first, last = rows.get(row["prev"], row), rows.get(row["next"], row)
        span = times[last["sample_token"]] - times[first["sample_token"]] or float("nan")
        velocity = [(last["translation"][axis] - first["translation"][axis]) / span for axis in (0, 1)]
        name = names[row["instance_token"]]
        if name and (row["num_lidar_pts"] + row["num_radar_pts"] or not with_points):
            box = {key: row[key] for key in ("sample_token", "translation", "size", "rotation")}
            box |= {"velocity": velocity, "tracking_id": row["instance_token"], "tracking_name": name}
            results[row["sample_token"]].append(box | {"tracking_score": 1.0})
    return results


def without_identities(results):
    def detection(box):
        rest = {key: value for key, value in box.items() if not key.startswith("tracking_")}
        return rest | {"detection_name": box["tracking_name"], "detection_score": 1.0, "attribute_name": ""}

    return {token: list(map(detection, boxes)) for token, boxes in results.items()}


def save(results, name="results.json"):
    Path(name).write_text(json.dumps({"meta": META, "results": results}))
    return name


def track(cli, root, results, *overrides):
    """The file that `flashbev track` writes."""
    cli("track", f"results={save(results)}", f"data.root={root}", "output_dir=tracked", *overrides)
    return read_json(Path("tracked/results_tracking.json"))


def score(cli, root, results, *overrides):
    arguments = f"results={save(results, 'tracks.json')}", f"data.root={root}", "output_dir=scored"
    cli("score", "task=tracking", *arguments, *overrides)
    return read_json(Path("scored/metrics.json"))
