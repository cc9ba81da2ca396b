"""The geometry of a random street: its road, houses, trees, traffic and camera."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from segdepth.core.camera import Camera
from segdepth.core.domain import Domain
from segdepth.core.example import VOID

_COLOURS = {
    "road": (96, 84, 128),
    "sidewalk": (204, 121, 167),
    "grass": (168, 220, 150),
    "building": (150, 150, 150),
    "pole": (30, 30, 30),
    "sign": (240, 228, 66),
    "tree": (0, 128, 94),
    "sky": (150, 205, 240),
    "person": (213, 94, 0),
    "vehicle": (0, 92, 190),
}
ROAD, SIDEWALK, GRASS, BUILDING, POLE, SIGN, TREE, SKY, PERSON, VEHICLE = range(len(_COLOURS))

DOMAIN = Domain("Generated streets", tuple(_COLOURS), tuple(_COLOURS.values()), depth_range=(0.5, 80.0))


Floats = NDArray[np.floating]
Integers = NDArray[np.integer]
Triple = tuple[float, float, float]


class Material(IntEnum):
    PLAIN = auto()
    ASPHALT = auto()
    PAVING = auto()
    LAWN = auto()
    FOLIAGE = auto()
    FACADE = auto()
    BODYWORK = auto()
    CABIN = auto()
    WHEEL = auto()
    SIGN = auto()


class Solid(NamedTuple):
    """A box or an ellipsoid.

    Attributes:
        base: The middle of its underside.
        size: Width, height and length.
        colour: sRGB, 0 to 1.
        taper: The width and length of a box's top, as shares of those of its underside.
        turn: Radians about the vertical.
        style: 0 to 1; chooses among the material's patterns.
    """

    base: Triple
    size: Triple
    label: int
    colour: Triple
    material: Material = Material.PLAIN
    ellipsoid: bool = False
    taper: tuple[float, float] = (1.0, 1.0)
    turn: float = 0.0
    style: float = 0.0


class Solids:
    """Many solids as arrays with one row each. In its own coordinates, each fills the cube from −1 to 1.

    Attributes:
        to_world: float64 (N, 4, 4), from a solid's own homogeneous coordinates to the street's.
        planes: float64 (N, 6, 4), a box's faces in its own coordinates; the product with a point inside is negative.
    """

    def __init__(self, solids: Sequence[Solid]) -> None:
        columns = [np.array(column) for column in zip(*solids, strict=True)]
        base, size, self.label, self.colour, self.material, self.ellipsoid, taper, turn, self.style = columns
        self.half = size / 2
        self.to_world = _placements(base + self.half * (0, 1, 0), self.half, turn)
        self.planes = _faces(taper)


def _placements(centre: Floats, half: Floats, turn: Floats) -> Floats:
    matrices = np.tile(np.eye(4), (len(centre), 1, 1))
    matrices[:, 0, 0] = matrices[:, 2, 2] = np.cos(turn)
    matrices[:, 0, 2], matrices[:, 2, 0] = np.sin(turn), -np.sin(turn)
    matrices[:, :3, :3] *= half[:, None]
    matrices[:, :3, 3] = centre
    return matrices


def _faces(taper: Floats) -> Floats:
    planes = np.zeros((len(taper), 3, 2, 4))
    planes[..., 3] = -1
    for axis in range(3):
        planes[:, axis, :, axis] = (1, -1)
    planes[:, ::2, :, 1] = (1 - taper[..., None]) / 2
    planes[:, ::2, :, 3] = -(1 + taper[..., None]) / 2
    return planes.reshape(-1, 6, 4)


@dataclass(frozen=True)
class CarCamera:
    """A pinhole camera on a car.

    Attributes:
        x: Metres to the right of the middle of the road. It stands at z = 0.
        height: Metres above the road.
        yaw: Radians to the right of the street's direction.
        horizon: Its height in the image, as a share from the top.
        focal: The focal length, as a share of the image's diagonal.
    """

    x: float
    height: float
    yaw: float
    horizon: float
    focal: float

    def focal_pixels(self, size: tuple[int, int]) -> float:
        return self.focal * math.hypot(*size)

    def intrinsics(self, size: tuple[int, int]) -> Camera:
        """Return the camera of an image of `size` (height, width)."""
        height, width = size
        return Camera(
            self.focal_pixels(size), cy=self.horizon * height - 0.5, width=width, height=height, source="generated"
        )

    def view(self, size: tuple[int, int]) -> Floats:
        """Return the matrix, float64 (4, 4), from the street to homogeneous (column, row, 1 / depth, 1)."""
        camera = self.intrinsics(size)
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        lens = np.array([[camera.fx, 0, camera.cx, 0], [0, -camera.fy, camera.cy, 0], [0, 0, 0, 1], [0, 0, 1, 0]])
        pose = [[cos, 0, -sin, -cos * self.x], [0, 1, 0, -self.height], [sin, 0, cos, -sin * self.x], [0, 0, 0, 1]]
        return lens @ np.array(pose)

    def rays(self, size: tuple[int, int]) -> Floats:
        """Return float32 (3, H·W): how far each pixel's ray moves in x, y and z for a metre of depth."""
        row, column = np.indices(size, dtype=np.float32).reshape(2, -1)
        back = np.linalg.inv(self.view(size))[:3].astype(np.float32)
        return back[:, 0:1] * column + back[:, 1:2] * row + back[:, 3:4]


Parts = Iterator[Solid]

# Colours recur across classes, so that colour alone does not give a class away.
# fmt: off
_PAINTS = (
    (0.92, 0.92, 0.9), (0.7, 0.72, 0.74), (0.42, 0.44, 0.47), (0.14, 0.14, 0.16), (0.68, 0.13, 0.12),
    (0.14, 0.26, 0.52), (0.2, 0.36, 0.27), (0.85, 0.68, 0.25), (0.45, 0.58, 0.7), (0.45, 0.33, 0.25),
)
_WALLS = (
    (0.87, 0.82, 0.7), (0.9, 0.88, 0.84), (0.66, 0.42, 0.33), (0.55, 0.36, 0.3), (0.68, 0.68, 0.67),
    (0.86, 0.74, 0.52), (0.68, 0.75, 0.79), (0.82, 0.66, 0.58), (0.66, 0.71, 0.6), (0.5, 0.51, 0.53),
)
# fmt: on
_ROOFS = ((0.52, 0.28, 0.21), (0.3, 0.31, 0.34), (0.4, 0.3, 0.26))
_SKINS = ((0.92, 0.74, 0.62), (0.78, 0.57, 0.42), (0.56, 0.38, 0.27), (0.38, 0.26, 0.19))
_DARKS = ((0.13, 0.13, 0.15), (0.18, 0.23, 0.35), (0.32, 0.25, 0.19), (0.4, 0.4, 0.42))
_SIGNS = ((0.8, 0.12, 0.12), (0.1, 0.32, 0.72), (0.93, 0.74, 0.12))


def place(parts: Iterable[Solid], where: Triple, turn: float = 0.0) -> Parts:
    """Turn an object about the vertical by `turn` radians, then move it."""
    cos, sin = math.cos(turn), math.sin(turn)
    for (x, y, z), *shape, _, style in parts:
        base = (where[0] + cos * x + sin * z, where[1] + y, where[2] - sin * x + cos * z)
        yield Solid._make((base, *shape, turn, style))


def vary(rng: Random, *colours: Triple) -> Triple:
    """Return one of the colours, a little lighter or darker and a little off in hue."""
    gain = rng.uniform(0.86, 1.08)
    red, green, blue = (min(1.0, value * gain * rng.uniform(0.97, 1.03)) for value in rng.choice(colours))
    return red, green, blue


def car(rng: Random) -> Parts:
    paint, tall = vary(rng, *_PAINTS, *_PAINTS[:4]), rng.uniform(0.92, 1.2)
    width, length, waist = rng.uniform(1.68, 1.9), rng.uniform(3.8, 4.7), 0.82 * tall
    cabin, back = rng.choice(((0.6, 0.04), (0.72, 0.11)))
    body, shoulder = (width, waist - 0.22, length), (width, 0.13, length)
    yield Solid((0, 0.22, 0), body, VEHICLE, paint, Material.BODYWORK)
    yield Solid((0, waist, 0), shoulder, VEHICLE, paint, taper=(0.93, 0.94))
    glasshouse = (0.92 * width, 0.5 * tall, cabin * length)
    yield Solid((0, waist + 0.13, -back * length), glasshouse, VEHICLE, paint, Material.CABIN, taper=(0.76, 0.6))
    yield from _wheels(width, length, 0.66)


def van(rng: Random) -> Parts:
    paint, width, length = vary(rng, *_PAINTS, *_WALLS[:2]), rng.uniform(1.95, 2.3), rng.uniform(5, 6)
    yield Solid((0, 0.3, 0), (width, 0.9, length), VEHICLE, paint, Material.BODYWORK)
    yield Solid((0, 1.2, 0.3 * length - 0.4), (width, 0.85, 2.2), VEHICLE, paint, Material.CABIN, taper=(0.88, 0.6))
    hold = (width, rng.uniform(0.95, 1.8), 0.72 * length)
    yield Solid((0, 1.2, -0.14 * length), hold, VEHICLE, paint, taper=(0.94, 0.99))
    for x in (-0.21 * width, 0.21 * width):
        yield Solid((x, 1.4, -length / 2), (0.36 * width, 0.5, 0.02), VEHICLE, (0.16, 0.19, 0.22))
    yield from _wheels(width, length, 0.78)


def _wheels(width: float, length: float, diameter: float) -> Parts:
    for x in (0.06 - width / 2, width / 2 - 0.06):
        for z in (-0.31 * length, 0.31 * length):
            yield Solid((x, -0.02, z), (0.3, diameter, diameter), VEHICLE, (0.1, 0.1, 0.11), Material.WHEEL, True)


def person(rng: Random) -> Parts:
    tall, stride = rng.uniform(0.86, 1.08), rng.uniform(0, 0.17)
    coat, trousers = vary(rng, *_PAINTS), vary(rng, *_DARKS)
    for side in (-1, 1):
        yield Solid((0.09 * side, 0, stride * side), (0.12, 0.9 * tall, 0.14), PERSON, trousers)
        yield Solid((0.09 * side, 0.35, stride * side / 2), (0.2, 0.75 * tall, 0.24), PERSON, trousers, ellipsoid=True)
        yield Solid((0.23 * side, 0.76 * tall, -stride * side), (0.13, 0.68 * tall, 0.15), PERSON, coat, ellipsoid=True)
    yield Solid((0, 0.76 * tall, 0), (0.46, 0.76 * tall, 0.32), PERSON, coat, ellipsoid=True)
    yield Solid((0, 1.49 * tall, 0.02), (0.18, 0.24, 0.2), PERSON, vary(rng, *_SKINS), ellipsoid=True)
    yield Solid((0, 1.49 * tall + 0.07, -0.02), (0.2, 0.2, 0.21), PERSON, vary(rng, *_DARKS), ellipsoid=True)


def tree(rng: Random, leaves: Triple) -> Parts:
    trunk, radius, colour = rng.uniform(2.2, 3.2), rng.uniform(1.4, 2.5), vary(rng, leaves)
    girth = 0.17 * radius
    yield Solid((0, 0, 0), (girth, trunk + radius, girth), TREE, vary(rng, (0.33, 0.27, 0.21)), taper=(0.5, 0.5))
    yield Solid((0, trunk - 0.3, 0), (2 * radius, 2.6 * radius, 2 * radius), TREE, colour, Material.FOLIAGE, True)
    for _ in range(4):
        base = (rng.uniform(-0.7, 0.7) * radius, trunk + rng.uniform(-0.2, 1) * radius, rng.uniform(-0.7, 0.7) * radius)
        side = rng.uniform(1.1, 1.5) * radius
        yield Solid(base, (side, 0.85 * side, side), TREE, vary(rng, colour), Material.FOLIAGE, True)


def bush(rng: Random, leaves: Triple) -> Parts:
    height = rng.uniform(1.6, 3.2)
    size = (rng.uniform(1.6, 2.6), height, rng.uniform(2.5, 5))
    yield Solid((0, -0.35 * height, 0), size, TREE, vary(rng, leaves), Material.FOLIAGE, True)


def building(rng: Random, length: float, floors: int) -> Parts:
    """Yield a house. Its front is the plane x = 0, and it extends towards positive x."""
    wall, height, deep = vary(rng, *_WALLS), 3.1 * floors + 0.9, rng.uniform(9, 13)
    yield Solid((deep / 2, 0, 0), (deep, height, length), BUILDING, wall, Material.FACADE, style=rng.random())
    yield Solid((deep / 2, height, 0), (deep + 0.6, 0.25, length + 0.3), BUILDING, vary(rng, wall))
    if rng.random() < 0.6:
        roof, ridge = (deep + 0.6, rng.uniform(2.5, 4.5), length + 0.3), (0.02, rng.uniform(0.5, 1))
        yield Solid((deep / 2, height + 0.25, 0), roof, BUILDING, vary(rng, *_ROOFS), taper=ridge)
    if rng.random() < 0.3:
        yield Solid((0, 2.7, 0), (2.2, 0.6, 0.6 * length), BUILDING, vary(rng, *_PAINTS), taper=(0.05, 1.0))


def street_lamp(height: float, colour: Triple) -> Parts:
    """Yield a lamp. Its arm reaches towards negative x."""
    yield Solid((0, 0, 0), (0.2, height, 0.2), POLE, colour, taper=(0.6, 0.6))
    yield Solid((-0.75, height, 0), (1.62, 0.09, 0.09), POLE, colour)
    yield Solid((-1.6, height - 0.08, 0), (0.8, 0.2, 0.34), POLE, (0.8, 0.8, 0.78), ellipsoid=True)


def sign(rng: Random) -> Parts:
    height, side, shape = rng.uniform(2.1, 2.7), rng.uniform(0.7, 1), rng.randrange(3)
    yield Solid((0, 0, 0), (0.09, height + side / 2, 0.09), POLE, vary(rng, (0.58, 0.6, 0.6)))
    taper = (0.02 if shape == 1 else 1.0, 1.0)
    colour = vary(rng, *_SIGNS)
    yield Solid((0, height, -0.08), (side, side, 0.05), SIGN, colour, Material.SIGN, shape == 2, taper, style=shape / 2)


def clutter(rng: Random) -> Parts:
    """Yield a bin or a cabinet, which belongs to no class."""
    width, height, length = rng.uniform(0.5, 0.7), rng.uniform(0.8, 1.3), rng.uniform(0.5, 1.3)
    yield Solid((0, 0, 0), (width, height, length), VOID, vary(rng, *_PAINTS))
    yield Solid((0, height, 0), (width + 0.08, 0.12, length + 0.08), VOID, vary(rng, *_DARKS), taper=(0.8, 0.8))


LANE = 3.2
_KERB = 0.14
_PARKING = 2.1
_FAR = 400.0
_LEAVES = ((0.3, 0.44, 0.18), (0.24, 0.38, 0.19), (0.4, 0.5, 0.2), (0.34, 0.43, 0.22), (0.62, 0.47, 0.18))


@dataclass(frozen=True)
class Street:
    """The plan of a street.

    Attributes:
        lanes: How many there are in each direction.
        parking: Whether cars park on the left and on the right.
        junction: Between which z, in metres, a road crosses.
        end: The z of the row of houses that closes the view.
    """

    lanes: int
    parking: tuple[bool, bool]
    junction: tuple[float, float]
    end: float
    leaves: Triple

    def kerb(self, side: int) -> float:
        """Return the metres from the middle of the road to the left (−1) or right (1) kerb."""
        return self.lanes * LANE + 0.3 + _PARKING * self.parking[side > 0]

    def blocks(self) -> tuple[tuple[float, float], ...]:
        return (-6.0, self.junction[0]), (self.junction[1], self.end)


def plan_street(rng: Random) -> Street:
    end = rng.uniform(65, 115)
    junction = rng.uniform(11, end - 20)
    parking = (rng.random() < 0.5, rng.random() < 0.6)
    return Street(rng.choice((1, 1, 2)), parking, (junction, junction + rng.uniform(7, 11)), end, vary(rng, *_LEAVES))


def place_camera(rng: Random, street: Street) -> CarCamera:
    x = (rng.randrange(street.lanes) + 0.5) * LANE + rng.uniform(-0.5, 0.5)
    return CarCamera(x, rng.uniform(1.3, 1.9), rng.gauss(0, 0.11), rng.uniform(0.46, 0.58), rng.uniform(0.62, 0.72))


def build_solids(rng: Random, street: Street) -> Parts:
    """Yield every solid of the street."""
    asphalt = vary(rng, (0.36, 0.36, 0.37), (0.44, 0.43, 0.42), (0.5, 0.49, 0.47))
    yield Solid((0, -0.5, 0), (2 * _FAR, 0.5, 2 * _FAR), ROAD, asphalt, Material.ASPHALT, style=rng.random())
    for side in (-1, 1):
        for start, stop in street.blocks():
            yield from _block(rng, street, side, start, stop)
            yield from _parked(rng, street, side, start, stop)
    yield from _far_end(rng, street)
    yield from _traffic(rng, street)


def _positions(rng: Random, start: float, stop: float, least: float, most: float) -> Iterator[float]:
    """Yield positions from `start` to `stop` that are between `least` and `most` apart."""
    z = start + rng.uniform(0, most - least / 2)
    while z < stop:
        yield z
        z += rng.uniform(least, most)


def _block(rng: Random, street: Street, side: int, start: float, stop: float) -> Parts:
    kerb, walk, kind = street.kerb(side), rng.uniform(2.2, 4.2), rng.choice(("town", "town", "gardens", "park"))
    paving, middle = vary(rng, (0.66, 0.64, 0.6), (0.55, 0.54, 0.53), (0.64, 0.54, 0.48)), (start + stop) / 2
    width = 80.0 if kind == "town" else walk
    yield Solid((side * (kerb + width / 2), 0, middle), (width, _KERB, stop - start), SIDEWALK, paving, Material.PAVING)
    if kind != "town":
        green = vary(rng, (0.38, 0.5, 0.23), (0.48, 0.52, 0.28))
        yield Solid((side * (kerb + walk + 40), 0, middle), (80, _KERB, stop - start), GRASS, green, Material.LAWN)
        for z in _positions(rng, max(start, 6), stop, 5, 14):
            plant = rng.choice((tree, bush))(rng, street.leaves)
            yield from place(plant, (side * (kerb + walk + rng.uniform(1.5, 4 if kind == "gardens" else 12)), 0, z))
    front = kerb + walk + {"town": 0, "gardens": rng.uniform(4, 7), "park": rng.uniform(16, 28)}[kind]
    yield from _houses(rng, side, front, max(start, 0) + 2, stop - 2, detached=kind == "gardens")
    yield from _on_sidewalk(rng, street, side, walk, max(start, 3) + 1, stop - 1)


def _houses(rng: Random, side: int, front: float, start: float, stop: float, detached: bool) -> Parts:
    floors = rng.randint(1, 2) if detached else rng.randint(2, 4)
    while stop - start > 5:
        length = rng.uniform(8, 17)
        length = length if stop - start - length > 5 else stop - start
        where = (side * (front + rng.uniform(0, 0.6)), 0, start + length / 2)
        yield from place(building(rng, length, floors + rng.randint(0, 1)), where, math.pi * (side < 0))
        start += length + detached * rng.uniform(3, 8)


def _on_sidewalk(rng: Random, street: Street, side: int, walk: float, start: float, stop: float) -> Parts:
    kerb, near = street.kerb(side), min(stop, 55)
    lamp = list(street_lamp(rng.uniform(5, 7.5), vary(rng, (0.55, 0.57, 0.58), (0.2, 0.24, 0.23))))
    for z in _positions(rng, start + 3, stop, 18, 24):
        yield from place(lamp, (side * (kerb + 0.4), _KERB, z), math.pi * (side < 0))
    for z in _positions(rng, start + 2, stop, 8, 14) if rng.random() < 0.4 else ():
        yield from place(tree(rng, street.leaves), (side * (kerb + 0.9), _KERB, z))
    for z in _positions(rng, start + 2, near, 8, 24):
        yield from place(sign(rng), (side * (kerb + rng.uniform(0.3, 0.7)), _KERB, z))
    for z in _positions(rng, start, near, 1, rng.uniform(10, 30)):
        where = (side * (kerb + rng.uniform(0.7, walk - 0.4)), _KERB, z)
        yield from place(person(rng), where, rng.choice((0, math.pi)) + rng.gauss(0, 0.4))
    for z in _positions(rng, start, near, 6, 28):
        yield from place(clutter(rng), (side * (kerb + walk - 0.5), _KERB, z))


def _vehicle(rng: Random, x: float, z: float, turn: float) -> Parts:
    return place((van if rng.random() < 0.13 else car)(rng), (x, 0, z), turn + rng.gauss(0, 0.025))


def _parked(rng: Random, street: Street, side: int, start: float, stop: float) -> Parts:
    if street.parking[side > 0]:
        for z in _positions(rng, max(start, 1) + 4, min(stop - 5, 65), 6, rng.uniform(7, 18)):
            yield from _vehicle(rng, side * (street.kerb(side) - 1.1), z, math.pi * (side < 0))


def _traffic(rng: Random, street: Street) -> Parts:
    start, stop = street.junction
    for lane in range(-street.lanes, street.lanes):
        for z in _positions(rng, 7.5, street.end - 8, 8, rng.uniform(25, 70)):
            if not start - 7 < z < stop + 2:
                yield from _vehicle(rng, (lane + 0.5) * LANE + rng.uniform(-0.3, 0.3), z, math.pi * (lane < 0))
    if rng.random() < 0.6:
        yield from _vehicle(rng, rng.uniform(-12, 12), (start + stop) / 2, rng.choice((-1, 1)) * math.pi / 2)
    for _ in range(rng.choice((0, 0, 1, 2, 3))):
        where = (rng.uniform(-street.kerb(-1), street.kerb(1)), 0, start - rng.uniform(1, 3.5))
        yield from place(person(rng), where, rng.choice((-1, 1)) * math.pi / 2)


def _far_end(rng: Random, street: Street) -> Parts:
    lawn = vary(rng, (0.38, 0.5, 0.23))
    yield Solid((0, 0, street.end + _FAR / 2), (2 * _FAR, _KERB, _FAR), GRASS, lawn, Material.LAWN)
    for x in _positions(rng, -70, 70, 14, 20):
        if rng.random() < 0.7:
            yield from place(building(rng, 16, rng.randint(2, 6)), (x, 0, street.end + 5), -math.pi / 2)
        else:
            crown = (22, rng.uniform(18, 28), 10)
            yield Solid((x, -6, street.end + 8), crown, TREE, vary(rng, street.leaves), Material.FOLIAGE, True)
