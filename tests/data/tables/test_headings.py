import math

import numpy as np
import pytest

from flashbev_det.core.geometry.frames import headings


def test_a_heading_does_not_depend_on_where_its_matrix_lies_in_memory():
    rng, ballast, results = np.random.default_rng(0), [], set()
    rotations = rng.normal(size=(339, 3, 3))
    for size in rng.integers(1, 900, 3000):
        ballast = [*ballast[-50:], np.empty(size)]
        results.add(headings(rotations.copy()).tobytes())
    [result] = results
    assert np.frombuffer(result) == pytest.approx([math.atan2(each[1, 0], each[0, 0]) for each in rotations])
