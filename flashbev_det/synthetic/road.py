"""A gently curved road on level ground. Places on it are (along, left) in metres from its centre line."""

from dataclasses import dataclass

import cv2
import numpy as np

from flashbev_det.synthetic.shapes import random_colour

LANE, PARKING, PAVEMENT = 3.6, 2.8, 3.0  # Widths, from the centre line outwards.
_TEXELS, _TEXEL = 768, 0.125  # The texture repeats every 96 m.


@dataclass(frozen=True)
class Road:
    pivot: np.ndarray  # (2,): the centre of its curve, in the global frame
    radius: float  # Positive if it bends left.
    heading: float  # At along = 0.
    lanes: int  # In each direction.
    texture: np.ndarray  # (left, along, 3) uint8

    def to_global(self, along: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions (..., 2) in the world, and the road's heading at each."""
        heading = self.heading + along / self.radius
        outwards = np.stack([np.sin(heading), -np.cos(heading)], axis=-1)
        return self.pivot + (self.radius - left)[..., None] * outwards, heading

    def colours(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """(H, W, 3) uint8: the ground at the global positions (H, W)."""
        cos, sin, side = float(np.cos(self.heading)), float(np.sin(self.heading)), float(np.sign(self.radius))
        x, y = (x - float(self.pivot[0])) * side, (y - float(self.pivot[1])) * side
        along = self.radius * np.arctan2(cos * x + sin * y, sin * x - cos * y)
        left = self.radius - side * np.sqrt(x * x + y * y)
        rows = left / _TEXEL + _TEXELS // 2
        # OpenCV 4 rounds every map to fixed point, and 5 does not. A seed must give one world with both.
        whole, fraction = cv2.convertMaps(along / _TEXEL, rows, cv2.CV_16SC2)
        whole -= whole // _TEXELS * _TEXELS  # OpenCV's own wrapping is slow, and so is NumPy's remainder.
        return cv2.remap(self.texture, whole, fraction, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)


def random_road(rng: np.random.Generator) -> Road:
    lanes = int(rng.integers(1, 3))
    radius = float(rng.choice([-1, 1]) / rng.uniform(1 / 1000, 1 / 150))
    heading = rng.uniform(-np.pi, np.pi)
    pivot = rng.uniform(400, 1600, 2) + radius * np.array([-np.sin(heading), np.cos(heading)])
    return Road(pivot, radius, heading, lanes, _random_texture(lanes, rng))


def _random_texture(lanes: int, rng: np.random.Generator) -> np.ndarray:
    along = np.arange(_TEXELS) * _TEXEL
    offset = np.abs(along - along[_TEXELS // 2])
    kerb = lanes * LANE + PARKING
    texture = np.empty((_TEXELS, _TEXELS, 3), np.float32)
    texture[:] = random_colour(rng, (0.08, 0.33), (0.1, 0.6), (0.3, 0.55))
    texture[offset < kerb + PAVEMENT] = random_colour(rng, (0, 0.15), (0, 0.2), (0.5, 0.7))
    texture[offset < kerb] = random_colour(rng, (0, 1), (0, 0.08), (0.25, 0.48))
    for line in range(lanes + 1):
        painted = (along % 8 < 3) | (line in (0, lanes))
        texture[np.ix_(np.abs(offset - line * LANE) < 0.1, painted)] = (215, 190, 70) if line == 0 else 220
    for cells, strength in ((24, 0.07), (384, 0.05)):
        noise = rng.normal(1, strength, (cells, cells)).astype(np.float32)
        texture *= cv2.resize(noise, (_TEXELS, _TEXELS))[..., None]
    return texture.clip(0, 255).astype(np.uint8)
