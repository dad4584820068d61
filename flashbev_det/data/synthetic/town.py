"""A generated town has streets that bend and cross, with all six masks of a nuScenes map painted on them.

The ego car drives on the main street, or turns off it at a junction. Everything that moves follows a lane, a
walkway or a crossing at a steady speed. Places are complex numbers here, so that a product turns them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike

from flashbev_det.data.synthetic import scene
from flashbev_det.data.synthetic.scene import KINDS, LANE, PARKING, PAVEMENT, Actor, GeneratedScene
from flashbev_det.data.synthetic.scene import random_colour as colour
from flashbev_det.data.tables.expansion import CITIES, LINES, Layers, parts_of

_STEP = 1.0  # Metres between the points of a path.
_SEEN = 100.0  # Metres from the ego car's drive, within which there are streets.
_PEOPLED = 62.0  # Likewise for objects.
_PLOT = 700.0  # Metres: each scene has a square of its city to itself.
_PLOTS = 17  # In a row of a city.
_TEXEL = 0.125  # Metres.
_FRACTION = 4  # Bits below a texel, in the coordinates that OpenCV draws at.
_CORNER = 4.0  # The radius of the kerb at a junction.
_SHOULDER = 0.5  # Metres between the outer lane and the kerb.
_CROSSING = 4.0  # The width of a crossing.
_STOP_LINE = 2.0  # The depth of a stop line.
_BY_KERB = {"car": 55, "truck": 5, "motorcycle": 5, "barrier": 16, "traffic_cone": 19}


@dataclass(frozen=True, eq=False)
class Path:
    """A path is a `Course` through points."""

    points: np.ndarray  # (P,) complex, in the global frame

    @cached_property
    def along(self) -> np.ndarray:
        return np.concatenate([[0], np.abs(np.diff(self.points)).cumsum()])

    @cached_property
    def heading(self) -> np.ndarray:
        return np.unwrap(np.angle(np.gradient(self.points)))

    @property
    def length(self) -> float:
        return float(self.along[-1])

    def at(self, along: ArrayLike, left: ArrayLike = 0) -> tuple[np.ndarray, np.ndarray]:
        """Give the places and the headings. Beyond its ends, the path goes straight on."""
        along = np.asarray(along, float)
        heading = np.interp(along, self.along, self.heading)
        offset = along - along.clip(0, self.length) + 1j * np.asarray(left)
        return np.interp(along, self.along, self.points) + offset * np.exp(1j * heading), heading

    def to_global(self, along: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places, heading = self.at(along, left)
        return _xy(places), heading

    def stretch(self, start: float, stop: float, left: float) -> np.ndarray:
        """Give the points (P,) of a line beside the path."""
        return self.at(np.linspace(start, stop, 2 + int(abs(stop - start) / _STEP)), left)[0]

    def strip(self, start: float, stop: float, right: float, left: float) -> shapely.Polygon:
        """Give the area between two such lines."""
        outline = np.concatenate([self.stretch(start, stop, right), self.stretch(stop, start, left)])
        return shapely.Polygon(_xy(outline))


@dataclass(frozen=True, eq=False)
class Street(Path):
    """A street has traffic on the right, in both directions."""

    lanes: int  # In each direction.

    @property
    def kerb(self) -> float:
        return self.lanes * LANE + _SHOULDER

    @cached_property
    def area(self) -> shapely.Polygon:
        return self.strip(0, self.length, -self.kerb, self.kerb)


@dataclass(frozen=True)
class Arm:
    """An arm is a street as it leaves a junction."""

    street: Street
    mouth: float  # Where along the street it is clear of the junction.
    way: int  # 1 if it leaves in the street's own direction, else -1.

    def strip(self, near: float, far: float, right: float, left: float) -> shapely.Polygon:
        """Give an area by its metres from the mouth, and from the centre line as seen when leaving."""
        way = self.way
        return self.street.strip(self.mouth + way * near, self.mouth + way * far, way * right, way * left)

    def lane(self, left: float) -> np.ndarray:
        """Give the points (P,) of a line from the mouth to the street's end."""
        return self.street.stretch(self.mouth, self.street.length * (self.way > 0), self.way * left)


Junction = list[Arm]  # The main street's two arms come first, the one behind before the one ahead.


@dataclass(frozen=True)
class Town:
    """A town is the `Ground` of a scene."""

    layers: Layers
    texture: np.ndarray  # (y, x, 3) uint8
    corner: np.ndarray  # (2,): where the first texel's centre is

    def colours(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        columns = (x - float(self.corner[0])) / _TEXEL
        rows = (y - float(self.corner[1])) / _TEXEL
        whole, fraction = cv2.convertMaps(columns, rows, cv2.CV_16SC2)
        return cv2.remap(self.texture, whole, fraction, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def city_of(number: int) -> str:
    """Name the location of the scene with this number. The devkit opens maps only under its own names."""
    return CITIES[number % len(CITIES)]


def random_town_scene(number: int, duration: float, rng: np.random.Generator) -> GeneratedScene:
    """Draw the scene with this number, which says where in its city it lies."""
    speed = rng.uniform(3, 10)
    drive = speed * duration
    middle = _PLOT * (complex(*divmod(number // len(CITIES), _PLOTS)) + 0.5 + 0.5j)
    main = _random_street(middle, rng.uniform(-np.pi, np.pi), drive / 2 + 1.5 * _SEEN, 0.035, rng)
    streets, junctions = _with_side_streets(main, drive + 1.4 * _SEEN, rng)

    start = (main.length - drive) / 2
    route = Path(main.stretch(0, main.length, -(rng.integers(main.lanes) + 0.5) * LANE))
    if junctions and rng.random() < 0.3:
        arms = min(junctions, key=lambda each: abs(each[0].mouth - start))
        route = _turn(arms[0], arms[rng.integers(2, len(arms))])
        speed = min(speed, 6)
        drive = speed * duration
        start = min(arms[0].mouth + rng.uniform(-15, 30) - drive / 2, route.length - drive - 10)
    ego = Actor("car", scene.random_shape(KINDS["car"], rng), start, 0, speed, rng.normal(0, 0.02), route)

    plan = _Plan(streets, junctions, rng)
    driven = route.stretch(start, start + drive, 0)
    crowd = _Crowd(ego, duration, driven, rng)
    crowd.fill(plan)
    return scene.lit_scene(_painted(plan, _xy(driven), rng), ego, crowd.actors, rng)


def _random_street(
    middle: complex, heading: float, half: float, bend: float, rng: np.random.Generator
) -> Street:
    """Draw a street that passes `middle` at its middle. Its curvature is at most `bend`, in 1/m."""
    along = np.arange(-int(half / _STEP), int(half / _STEP) + 1) * _STEP
    waves = 2 * np.pi / rng.uniform((90, 160), (160, 320))
    swings = np.minimum(bend / 2 / waves, 0.6) * rng.uniform(0.1, 1, 2)  # So it never turns back.
    turns = swings @ np.sin(waves[:, None] * along + rng.uniform(0, 2 * np.pi, (2, 1)))
    points = _STEP * np.exp(1j * (heading + turns - turns[len(along) // 2])).cumsum()
    return Street(points - points[len(along) // 2] + middle, int(rng.integers(1, 3)))


def _with_side_streets(
    main: Street, span: float, rng: np.random.Generator
) -> tuple[list[Street], list[Junction]]:
    """Let streets cross or join the middle `span` of the main one. Each ends before it meets another."""
    streets = [main]
    junctions = []
    along = (main.length - span) / 2 + rng.uniform(0, 60)
    while along < (main.length + span) / 2:
        place, heading = main.at(along)
        skew = rng.uniform(-0.45, 0.45)
        whole = _random_street(complex(place), heading + np.pi / 2 + skew, _SEEN, 0.02, rng)
        points = shapely.points(_xy(whole.points))
        offsets = whole.along - whole.length / 2
        is_blocked = shapely.distance(points, main.area) < np.minimum(np.abs(offsets) / 2 - 8, 20)
        for other in streets[1:]:
            is_blocked |= shapely.distance(points, other.area) < 18
        ways = [[-1, 1], [-1, 1], [-1], [1]][rng.integers(4)]
        lengths = {way: np.abs(offsets[is_blocked & (way * offsets >= 0)]).min(initial=_SEEN) for way in ways}
        lengths = {way: length for way, length in lengths.items() if length > 35}
        if lengths:
            before = lengths.get(-1, 0)
            centre = whole.length / 2
            side = Street(whole.stretch(centre - before, centre + lengths.get(1, 0), 0), whole.lanes)
            on_main, on_side = [
                (other.kerb + own.kerb * abs(np.sin(skew))) / np.cos(skew) + _CORNER / 2
                for own, other in ((main, side), (side, main))
            ]
            streets.append(side)
            arms = [Arm(main, along + way * on_main, way) for way in (-1, 1)]
            junctions.append(arms + [Arm(side, before + way * on_side, way) for way in lengths])
        along += rng.uniform(50, 90)
    return streets, junctions


def _turn(entry: Arm, leaving: Arm) -> Path:
    """Join the lane that enters a junction to one that leaves it. A right turn takes the outer lanes."""
    ways = [arm.way * np.exp(1j * arm.street.at(arm.mouth)[1]) for arm in (entry, leaving)]
    is_right = (ways[1] / ways[0]).imag > 0.5
    lefts = [(arm.street.lanes - 0.5 if is_right else 0.5) * LANE for arm in (entry, leaving)]
    before = entry.lane(lefts[0])[::-1]
    after = leaving.lane(-lefts[1])
    pull = 0.4 * abs(after[0] - before[-1])
    controls = before[-1], before[-1] - pull * ways[0], after[0] - pull * ways[1], after[0]
    t = np.linspace(0, 1, 25)[1:-1]
    bezier = np.array([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]).T @ controls
    return Path(np.concatenate([before, bezier, after]))


class _Plan:
    """A plan has a town's areas and lines, and the places in it that objects seek."""

    def __init__(self, streets: list[Street], junctions: list[Junction], rng: np.random.Generator) -> None:
        self.streets = streets
        self.junctions = junctions
        self.crossings = [arm for arms in junctions for arm in arms if rng.random() < 0.7]
        self.bays: list[tuple[Street, float, float, int]] = []  # By a street: start, stop and side.
        # Dividers end where the stop lines begin.
        depth = _CROSSING + 1 + _STOP_LINE
        arms = [arm for each in junctions for arm in each]
        unmarked = shapely.union_all(
            [arm.strip(-2 * arm.street.kerb - 4, depth, -arm.street.kerb, arm.street.kerb) for arm in arms]
        )
        roads = shapely.union_all([street.area for street in streets]).buffer(_CORNER, 4).buffer(-_CORNER, 4)
        bays = list(self._random_bays(unmarked, rng))
        kerbs = shapely.union_all([roads, *(bay.buffer(0.05, 1) for bay in bays)])
        self.paved = kerbs.buffer(rng.uniform(0.8, 1.3) * PAVEMENT, 4)
        self.lots = list(self._random_lots(rng))
        lots = [street.strip(*place) for street, *place in self.lots]
        areas = {
            "drivable_area": [kerbs, *lots],
            "walkway": [self.paved - kerbs],
            "carpark_area": [*bays, *lots],
            "ped_crossing": [
                arm.strip(0, _CROSSING, -arm.street.kerb, arm.street.kerb) for arm in self.crossings
            ],
            "stop_line": [arm.strip(depth - _STOP_LINE, depth, 0, arm.street.kerb) for arm in arms],
        }
        self.paved = shapely.union_all([self.paved, *lots])
        lines: dict[str, list[shapely.Geometry]] = {layer: [] for layer in LINES}
        for street in streets:
            for lane in range(1 - street.lanes, street.lanes):
                line = shapely.LineString(_xy(street.stretch(0, street.length, lane * LANE)))
                lines["lane_divider" if lane else "road_divider"].append(line - unmarked)
        self.layers = {
            layer: parts_of(
                shapely.simplify(np.array(own, object), 0.04), dimensions=1 if layer in LINES else 2
            )
            for layer, own in (areas | lines).items()
        }

    def _random_bays(self, unmarked: shapely.Geometry, rng: np.random.Generator) -> Iterator[shapely.Polygon]:
        for street, start, stop, side in self._stretches((15, 40), (20, 90), rng):
            bay = street.strip(start, stop, side * street.kerb, side * (street.kerb + PARKING))
            if bay.distance(unmarked) > 3 or unmarked.is_empty:
                self.bays.append((street, start, stop, side))
                yield bay

    def _random_lots(self, rng: np.random.Generator) -> Iterator[tuple[Street, float, float, float, float]]:
        """Yield car parks behind the walkway, each as the arguments of its street's `strip`."""
        taken = self.paved
        for street, start, stop, side in self._stretches((15, 30), (40, 160), rng):
            near = street.kerb + 1.3 * PAVEMENT + 0.3
            place = start, stop, side * near, side * (near + rng.uniform(7, 14))
            lot = street.strip(*place)
            if lot.is_valid and not lot.intersects(taken):
                taken |= lot
                yield street, *place

    def _stretches(
        self, lengths: tuple[int, int], gaps: tuple[int, int], rng: np.random.Generator
    ) -> Iterator[tuple[Street, float, float, int]]:
        for street in self.streets:
            for side in (1, -1):
                start = rng.uniform(0, gaps[1])
                while (stop := start + rng.uniform(*lengths)) < street.length:
                    yield street, start, stop, side
                    start = stop + rng.uniform(*gaps)


class _Crowd:
    """A crowd is the actors of a scene. One is added only if it meets no other at any time."""

    def __init__(self, ego: Actor, duration: float, driven: np.ndarray, rng: np.random.Generator) -> None:
        self.actors: list[Actor] = []
        self._rng = rng
        self._driven = driven
        self._times = np.linspace(0, duration, 1 + int(5 * duration))
        # The ego frame's origin is the rear axle, so the car's own place is further ahead.
        self._taken = self._footprints(replace(ego, along=ego.along + 1.4), clearance=0.7)[None]

    def fill(self, plan: _Plan) -> None:
        rng = self._rng
        shapely.prepare(plan.paved)
        walkable = shapely.union_all([*plan.layers["walkway"], *plan.layers["ped_crossing"]]).buffer(0.3, 2)
        shapely.prepare(walkable)
        for arms in plan.junctions:
            self._add_junction(arms)
        for arm in plan.crossings:
            place, heading = arm.street.at(arm.mouth + arm.way * _CROSSING / 2)
            across = Path(place + 1j * np.exp(1j * heading) * arm.street.kerb * np.array([-1, 1]))
            self._scatter({"pedestrian": 1}, across, (0, across.length), 20, (-1.2, 1.2), within=walkable)
        main = plan.streets[0]
        for lane in range(main.lanes):
            for way in (1, -1):
                path = Path(main.stretch(0, main.length, -way * (lane + 0.5) * LANE)[::way])
                spacing = rng.uniform(25, 60)
                self._scatter(scene.TRAFFIC, path, (0, path.length), spacing, (-0.3, 0.3), rng.uniform(3, 12))
        for street, start, stop, side in plan.bays:
            left = side * (street.kerb + PARKING / 2)
            self._scatter(_BY_KERB, street, (start + 3, stop - 3), 7, (left, left), yaw=np.pi * (side > 0))
        for street, start, stop, near, far in plan.lots:
            left = (near + far) / 2
            self._scatter({"car": 1}, street, (start + 2, stop - 2), 7, (left, left), yaw=np.pi / 2)
        for street in plan.streets:
            whole = 0, street.length
            for side in (1, -1):
                kerb = side * street.kerb
                lefts = kerb, kerb + side * (PARKING + PAVEMENT)
                self._scatter(scene.ON_PAVEMENT, street, whole, 14, lefts, turn=np.pi, within=walkable)
                lefts = kerb + side * 18, kerb + side * 30
                self._scatter({"building": 1}, street, whole, 35, lefts, turn=0.1, beside=plan.paved)
                lefts = kerb + side * 6, kerb + side * 20
                self._scatter(scene.BEYOND, street, whole, 18, lefts, turn=np.pi, beside=plan.paved)

    def _add_junction(self, arms: Junction) -> None:
        """Let some traffic turn off the main street, while that of the side street waits at its stop line."""
        rng = self._rng
        for arm in arms[2:]:
            path = _turn(arms[rng.integers(2)], arm)
            span = max(path.length - 150, 0), path.length - 6 * self._times[-1]
            self._scatter(scene.TRAFFIC, path, span, 60, (-0.2, 0.2), rng.uniform(3, 6))
            queue = Path(arm.lane((rng.integers(arm.street.lanes) + 0.5) * LANE)[::-1])
            front = queue.length - _CROSSING - _STOP_LINE - 1.5
            for _ in range(rng.integers(4)):
                kind = scene.random_kind(scene.TRAFFIC, rng)
                shape = scene.random_shape(KINDS[kind], rng)
                if front > shape.size[0]:
                    self._add(Actor(kind, shape, front - shape.size[0] / 2, 0, 0, 0, queue))
                front -= shape.size[0] + rng.uniform(1, 3)

    def _scatter(
        self,
        kinds: dict[str, int],
        path: Path,
        span: tuple[float, float],
        spacing: float,
        lefts: tuple[float, float],
        speed: float = 0.0,
        *,
        yaw: float = 0.0,
        turn: float = 0.03,
        within: shapely.Geometry | None = None,
        beside: shapely.Geometry | None = None,
    ) -> None:
        """Try a place every `spacing` metres or so, for actors that stay `within` or `beside` an area."""
        rng = self._rng
        for along in rng.uniform(min(span), max(span), rng.poisson(max(span[1] - span[0], 0) / spacing)):
            left = rng.uniform(min(lefts), max(lefts))
            places, _ = path.at(along + speed * self._times, left)
            if np.abs(places[:, None] - self._driven).min() > _PEOPLED:
                continue
            kind = scene.random_kind(kinds, rng)
            heading = yaw + rng.uniform(-turn, turn) + np.pi / 2 * (kind == "barrier")
            actor = Actor(kind, scene.random_shape(KINDS[kind], rng), along, left, speed, heading, path)
            if kind == "pedestrian" and rng.random() < 0.6:
                pace = rng.choice([-1, 1]) * rng.uniform(0.8, 1.7)
                actor = replace(actor, speed=pace, yaw=np.pi * (pace < 0))
            self._add(actor, within, beside)

    def _add(
        self, actor: Actor, within: shapely.Geometry | None = None, beside: shapely.Geometry | None = None
    ) -> None:
        footprints = self._footprints(actor)
        if within is not None and not shapely.contains(within, footprints).all():
            return
        if beside is not None and shapely.intersects(beside, footprints).any():
            return
        if not shapely.intersects(self._taken, footprints).any():
            self._taken = np.vstack([self._taken, footprints])
            self.actors.append(actor)

    def _footprints(self, actor: Actor, clearance: float = 0.15) -> np.ndarray:
        """Give an actor's rectangle (T,) at each time, lengthened by the way that it goes until the next."""
        assert isinstance(actor.course, Path)
        places, heading = actor.course.at(actor.along + actor.speed * self._times, actor.left)
        length, width = actor.shape.size[:2] / 2 + clearance
        length += abs(actor.speed) / 8
        corners = length * np.array([1, -1, -1, 1]) + 1j * width * np.array([1, 1, -1, -1])
        return shapely.polygons(_xy(places[:, None] + np.exp(1j * (heading[:, None] + actor.yaw)) * corners))


def _painted(plan: _Plan, driven: np.ndarray, rng: np.random.Generator) -> Town:
    """Paint a plan on a texture that spans all that is seen from the places `driven` (P, 2)."""
    corner = np.floor(driven.min(0) - _SEEN)
    width, height = ((driven.max(0) + _SEEN - corner) / _TEXEL).astype(int).tolist()
    owners = np.zeros((height, width), np.uint8)
    colours = [colour(rng, (0.08, 0.33), (0.1, 0.6), (0.3, 0.55))]

    def paint(shapes: ArrayLike, own: tuple[float, float, float]) -> None:
        for polygon in parts_of(np.array(shapes, object), dimensions=2):
            rings = [(shapely.get_coordinates(ring) - corner) / _TEXEL for ring in shapely.get_rings(polygon)]
            fixed = [(ring * 2**_FRACTION).round().astype(np.int32) for ring in rings]
            cv2.fillPoly(owners, fixed, (len(colours),), shift=_FRACTION)
        colours.append(own)

    layers = {layer: np.array(shapes, object) for layer, shapes in plan.layers.items()}
    paint(layers["walkway"], colour(rng, (0, 0.15), (0, 0.2), (0.55, 0.72)))
    paint(layers["drivable_area"], colour(rng, (0, 1), (0, 0.08), (0.22, 0.42)))
    paint(layers["carpark_area"], colour(rng, (0.55, 0.7), (0.2, 0.4), (0.35, 0.55)))
    paint(shapely.buffer(layers["road_divider"], 0.12, quad_segs=1), (215, 190, 70))
    paint([*_dashes(layers["lane_divider"]), *layers["stop_line"], *_zebras(plan.crossings)], (220, 220, 220))

    texture = cv2.applyColorMap(owners, np.resize(np.array(colours, np.uint8), (256, 1, 3)))
    shade = np.ones((height // 2, width // 2), np.float32)
    for texels, strength in ((32, 0.07), (2, 0.05)):
        noise = 1 + strength * rng.standard_normal((height // texels, width // texels), np.float32)
        shade *= cv2.resize(noise, shade.shape[::-1])
    shades = (128 * shade).astype(np.uint8).repeat(2, 0).repeat(2, 1)
    texture = texture[: len(shades), : shades.shape[1]]
    return Town(plan.layers, cv2.multiply(texture, cv2.merge([shades] * 3), scale=1 / 128), corner)


def _dashes(lines: np.ndarray) -> Iterator[shapely.Polygon]:
    for line in lines:
        for start in np.arange(0, line.length - 3, 6):
            ends = shapely.line_interpolate_point(line, [start, start + 3])
            yield shapely.LineString(ends).buffer(0.1, cap_style="flat")


def _zebras(crossings: list[Arm]) -> Iterator[shapely.Polygon]:
    for arm in crossings:
        for left in np.arange(0.2 - arm.street.kerb, arm.street.kerb - 0.4, 1.2):
            yield arm.strip(0, _CROSSING, left, left + 0.5)


def _xy(places: np.ndarray) -> np.ndarray:
    return np.stack([places.real, places.imag], -1)
