"""The overlap of two boxes by shapely. A box is x, y, z, length, width, height and yaw."""

from shapely.affinity import rotate, translate
from shapely.geometry import box as rectangle


def shapely_iou(a, b, in_3d):
    def outline(box):  # Around a's centre, so that map coordinates cost no precision.
        turned = rotate(rectangle(-box[3] / 2, -box[4] / 2, box[3] / 2, box[4] / 2), box[6], use_radians=True)
        return translate(turned, box[0] - a[0], box[1] - a[1])

    if abs(a[0] - b[0]) + abs(a[1] - b[1]) > a[3] + a[4] + b[3] + b[4]:
        return 0.0
    common, sizes = outline(a).intersection(outline(b)).area, [a[3] * a[4], b[3] * b[4]]
    if in_3d:
        common *= max(min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2), 0)
        sizes = [sizes[0] * a[5], sizes[1] * b[5]]
    return common / (sum(sizes) - common)
