"""The devkit's masks of a map, with its drawing of lines mended for shapely 2."""

import numpy as np
import pytest
import shapely
from nuscenes.map_expansion.map_api import NuScenesMapExplorer
from pyquaternion import Quaternion

LAYERS = ["drivable_area", "ped_crossing", "walkway", "stop_line", "carpark_area"]
LAYERS += ["road_divider", "lane_divider"]


def devkit_masks(devkit_map, global_from_patch, metres=(100, 100), cells=(200, 200), digits=6):
    """Masks (K, X, Y), as BEVFusion asks for them. `digits` removes the float noise of a clipped end."""
    draw = NuScenesMapExplorer.mask_for_lines

    def draw_parts(lines, mask):
        for line in shapely.get_parts(lines):
            draw(shapely.transform(line, lambda points: points.round(digits)), mask)
        return mask

    ahead = Quaternion(matrix=global_from_patch[:3, :3], atol=1e-6).rotate([1, 0, 0])
    box = (*global_from_patch[:2, 3], metres[1], metres[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NuScenesMapExplorer, "mask_for_lines", staticmethod(draw_parts))
        masks = devkit_map.get_map_mask(box, np.degrees(np.arctan2(ahead[1], ahead[0])), LAYERS, cells[::-1])
    return masks.transpose(0, 2, 1).astype(bool)
