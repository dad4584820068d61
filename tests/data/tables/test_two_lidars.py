"""All LiDARs of a dataset's tables form one cloud."""

import numpy as np
from helpers import edit_table, read_json

from flashbev_det.data.check import SCANS, check_files
from flashbev_det.data.tables.clouds import read_cloud
from flashbev_det.data.tables.root import open_dataset


def add_second_lidar(tables, sample_without):
    """Add a LiDAR that gives the first one's scans from 2 m above it, but drops one sample."""
    [lidar] = [row for row in read_json(tables / "sensor.json") if row["modality"] == "lidar"]
    rigs = [
        row for row in read_json(tables / "calibrated_sensor.json") if row["sensor_token"] == lidar["token"]
    ]
    mounts = {row["token"] for row in rigs}
    scans = [
        row for row in read_json(tables / "sample_data.json") if row["calibrated_sensor_token"] in mounts
    ]

    def second(row, *links):
        return row | {key: row[key] and f"{row[key]}-second" for key in ("token", *links)}

    added = {
        "sensor": [second(lidar) | {"channel": "LIDAR_MAST"}],
        "calibrated_sensor": [
            second(row, "sensor_token") | {"translation": np.add(row["translation"], [0, 0, 2]).tolist()}
            for row in rigs
        ],
        "sample_data": [
            second(row, "calibrated_sensor_token", "prev", "next")
            for row in scans
            if row["sample_token"] != sample_without
        ],
    }
    for name, records in added.items():
        edit_table(tables, name, lambda rows, records=records: rows.extend(records))


def cloud(index, sample, sweeps):
    return read_cloud(
        index.root, index.scans[index.scans.history(index.keyframes.scan[sample], sweeps)], near=1
    )


def test_a_second_lidar_joins_the_cloud(tables):
    alone = open_dataset(tables.parent, None)
    add_second_lidar(tables, alone.keyframes.token[-1])
    both = open_dataset(tables.parent, None)
    first, added = np.split(cloud(both, 1, 1), 2)
    np.testing.assert_array_equal(first, cloud(alone, 1, 1))
    np.testing.assert_allclose(np.linalg.norm(added - first, axis=1), 2, atol=1e-4)
    assert len(cloud(both, 1, 3)) == 2 * len(cloud(alone, 1, 3))
    np.testing.assert_array_equal(cloud(both, -1, 3), cloud(alone, -1, 3))
    findings = check_files(both, [str(both.keyframes.scene[0])], 1)
    assert [each.files for each in findings if each.sensor == SCANS] == [6]

    (tables / "flashbev.json").write_text('{"lidars": ["LIDAR_TOP"]}')
    np.testing.assert_array_equal(cloud(open_dataset(tables.parent, None), 1, 3), cloud(alone, 1, 3))
