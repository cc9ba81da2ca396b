"""A random street: where its road, houses, trees and traffic are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from segdepth.data.streets import things
from segdepth.data.streets.camera import CarCamera
from segdepth.data.streets.classes import GRASS, ROAD, SIDEWALK, TREE
from segdepth.data.streets.solids import Material, Solid, Triple
from segdepth.data.streets.things import Parts, place, vary

LANE = 3.2
_KERB = 0.14
_PARKING = 2.1
_FAR = 400.0
_LEAVES = ((0.3, 0.44, 0.18), (0.24, 0.38, 0.19), (0.4, 0.5, 0.2), (0.34, 0.43, 0.22), (0.62, 0.47, 0.18))


@dataclass(frozen=True)
class Street:
    """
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
        """Metres from the middle of the road to the left (−1) or right (1) kerb."""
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


def furnish(rng: Random, street: Street) -> Parts:
    """Every solid of the street."""
    asphalt = vary(rng, (0.36, 0.36, 0.37), (0.44, 0.43, 0.42), (0.5, 0.49, 0.47))
    yield Solid((0, -0.5, 0), (2 * _FAR, 0.5, 2 * _FAR), ROAD, asphalt, Material.ASPHALT, style=rng.random())
    for side in (-1, 1):
        for start, stop in street.blocks():
            yield from _block(rng, street, side, start, stop)
            yield from _parked(rng, street, side, start, stop)
    yield from _far_end(rng, street)
    yield from _traffic(rng, street)


def _spots(rng: Random, start: float, stop: float, least: float, most: float) -> Iterator[float]:
    """Positions from `start` to `stop` that are between `least` and `most` apart."""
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
        for z in _spots(rng, max(start, 6), stop, 5, 14):
            plant = rng.choice((things.tree, things.bush))(rng, street.leaves)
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
        yield from place(things.building(rng, length, floors + rng.randint(0, 1)), where, math.pi * (side < 0))
        start += length + detached * rng.uniform(3, 8)


def _on_sidewalk(rng: Random, street: Street, side: int, walk: float, start: float, stop: float) -> Parts:
    kerb, near = street.kerb(side), min(stop, 55)
    lamp = list(things.lamp(rng.uniform(5, 7.5), vary(rng, (0.55, 0.57, 0.58), (0.2, 0.24, 0.23))))
    for z in _spots(rng, start + 3, stop, 18, 24):
        yield from place(lamp, (side * (kerb + 0.4), _KERB, z), math.pi * (side < 0))
    for z in _spots(rng, start + 2, stop, 8, 14) if rng.random() < 0.4 else ():
        yield from place(things.tree(rng, street.leaves), (side * (kerb + 0.9), _KERB, z))
    for z in _spots(rng, start + 2, near, 8, 24):
        yield from place(things.sign(rng), (side * (kerb + rng.uniform(0.3, 0.7)), _KERB, z))
    for z in _spots(rng, start, near, 1, rng.uniform(10, 30)):
        where = (side * (kerb + rng.uniform(0.7, walk - 0.4)), _KERB, z)
        yield from place(things.person(rng), where, rng.choice((0, math.pi)) + rng.gauss(0, 0.4))
    for z in _spots(rng, start, near, 6, 28):
        yield from place(things.clutter(rng), (side * (kerb + walk - 0.5), _KERB, z))


def _vehicle(rng: Random, x: float, z: float, turn: float) -> Parts:
    return place((things.van if rng.random() < 0.13 else things.car)(rng), (x, 0, z), turn + rng.gauss(0, 0.025))


def _parked(rng: Random, street: Street, side: int, start: float, stop: float) -> Parts:
    if street.parking[side > 0]:
        for z in _spots(rng, max(start, 1) + 4, min(stop - 5, 65), 6, rng.uniform(7, 18)):
            yield from _vehicle(rng, side * (street.kerb(side) - 1.1), z, math.pi * (side < 0))


def _traffic(rng: Random, street: Street) -> Parts:
    start, stop = street.junction
    for lane in range(-street.lanes, street.lanes):
        for z in _spots(rng, 7.5, street.end - 8, 8, rng.uniform(25, 70)):
            if not start - 7 < z < stop + 2:
                yield from _vehicle(rng, (lane + 0.5) * LANE + rng.uniform(-0.3, 0.3), z, math.pi * (lane < 0))
    if rng.random() < 0.6:
        yield from _vehicle(rng, rng.uniform(-12, 12), (start + stop) / 2, rng.choice((-1, 1)) * math.pi / 2)
    for _ in range(rng.choice((0, 0, 1, 2, 3))):
        where = (rng.uniform(-street.kerb(-1), street.kerb(1)), 0, start - rng.uniform(1, 3.5))
        yield from place(things.person(rng), where, rng.choice((-1, 1)) * math.pi / 2)


def _far_end(rng: Random, street: Street) -> Parts:
    lawn = vary(rng, (0.38, 0.5, 0.23))
    yield Solid((0, 0, street.end + _FAR / 2), (2 * _FAR, _KERB, _FAR), GRASS, lawn, Material.LAWN)
    for x in _spots(rng, -70, 70, 14, 20):
        if rng.random() < 0.7:
            yield from place(things.building(rng, 16, rng.randint(2, 6)), (x, 0, street.end + 5), -math.pi / 2)
        else:
            crown = (22, rng.uniform(18, 28), 10)
            yield Solid((x, -6, street.end + 8), crown, TREE, vary(rng, street.leaves), Material.FOLIAGE, True)
