"""Rendering a street: rasterising, lighting and textures.

A view is a 4×4 matrix from the street to homogeneous (column, row, nearness, 1). It keeps planes planes and quadrics
quadrics, so a pixel's ray is a line of constant column and row, and the same code serves the camera and the sun.
Nearness is inverse depth for the camera, and grows with height for the sun.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from random import Random

import numpy as np
from scipy import ndimage

from segdepth.data.streets.world import LANE, Floats, Integers, Material, Solids, Street, Triple

_SIDE = 512


def noise(across: Floats, along: Floats) -> Floats:
    """Return value noise, float32 with mean 0 and deviation 1. Its largest features are about one unit wide."""
    column = (across * 32 + 2**14).astype(np.int32) & (_SIDE - 1)
    row = (along * 32 + 2**14).astype(np.int32) & (_SIDE - 1)
    return _tile().take(row * _SIDE + column)


def smooth_noise(across: Floats, along: Floats) -> Floats:
    """Return the same noise interpolated, for where one cell of the tile covers many pixels."""
    return ndimage.map_coordinates(_tile().reshape(_SIDE, _SIDE), (along * 32, across * 32), order=1, mode="grid-wrap")


@cache
def _tile() -> Floats:
    frequency = np.hypot(np.fft.fftfreq(_SIDE)[:, None], np.fft.rfftfreq(_SIDE))
    spectrum = np.fft.rfft2(np.random.default_rng(0).standard_normal((_SIDE, _SIDE)))
    tile = np.fft.irfft2(spectrum * np.exp(-((frequency / 0.25) ** 2)) / np.hypot(frequency, 1 / 96) ** 1.4)
    return ((tile - tile.mean()) / tile.std()).astype(np.float32).ravel()


_CORNERS = np.array([(*corner, 1) for corner in product((-1, 1), repeat=3)], dtype=float).T
_EDGES = np.array([(corner, corner | bit) for corner in range(8) for bit in (1, 2, 4) if not corner & bit]).T
_NEAREST = 0.1


def rasterise(solids: Solids, view: Floats, size: tuple[int, int]) -> tuple[Integers, Floats]:
    """Return the nearest solid's index, int (H, W), and nearness, float32 (H, W); −1 and 0 where there is none."""
    to_screen = view @ solids.to_world
    bounds = _bounds(to_screen, size)
    seen = (bounds[1] > bounds[0]).all(0)
    best = np.zeros(size[0] * size[1], dtype=np.int64)
    for intersect, chosen in ((_boxes, seen & ~solids.ellipsoid), (_ellipsoids, seen & solids.ellipsoid)):
        index = np.flatnonzero(chosen)
        fragments = _Fragments(index, bounds[..., index])
        nearness = intersect(solids, to_screen[index], fragments).astype(np.float32)
        # Positive floats sort as their bits do, so one maximum finds both the nearness and its owner.
        keys = nearness.view(np.int32).astype(np.int64) << 32 | fragments.by_solid(index + 1)
        np.maximum.at(best, fragments.by_row(fragments.row * size[1]) + fragments.column, keys * (nearness > 0))
    best = best.reshape(size)
    return (best & 0xFFFFFFFF) - 1, (best >> 32).astype(np.int32).view(np.float32)


class _Fragments:
    """Every pair of a solid and a pixel of its bounding rectangle, row by row."""

    def __init__(self, index: Integers, bounds: Integers) -> None:
        (left, top), (right, bottom) = bounds
        self.index, self.width, self.area = index, right - left, (right - left) * (bottom - top)
        self.owner = np.repeat(np.arange(len(index)), bottom - top)
        self.row = _ranges(top, bottom - top)
        self.column = _ranges(left[self.owner], self.width[self.owner])

    def by_solid(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.area)

    def by_row(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.width[self.owner])


def _ranges(starts: Integers, lengths: Integers) -> Integers:
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def _bounds(to_screen: Floats, size: tuple[int, int]) -> Integers:
    """Return bounding rectangles, int (first and stop, column and row, N), of what is ahead of the view."""
    corners = (to_screen @ _CORNERS).transpose(1, 2, 0)
    start, end = corners[:, _EDGES[0]], corners[:, _EDGES[1]]
    with np.errstate(divide="ignore", invalid="ignore"):
        cut = np.nan_to_num(np.clip((_NEAREST - start[3]) / (end[3] - start[3]), 0, 1))
    points = np.concatenate([corners, start + cut * (end - start)], axis=1)
    ahead = points[3] > _NEAREST / 2
    pixels = points[:2] / np.where(ahead, points[3], 1)
    extremes = np.where(ahead, pixels, np.inf).min(1), np.where(ahead, pixels, -np.inf).max(1)
    return np.clip(np.ceil(extremes), 0, [[size[1]], [size[0]]]).astype(np.int64)


def _boxes(solids: Solids, to_screen: Floats, fragments: _Fragments) -> Floats:
    planes = solids.planes[fragments.index] @ np.linalg.inv(to_screen)
    facing = planes[..., 2] > 0
    planes /= np.where(facing, -1, 1)[..., None] * np.maximum(np.abs(planes[..., 2:3]), 1e-9)
    # A ray enters at the last face that looks towards it, and must do so before it passes any of the others.
    column = fragments.column.astype(np.float32)
    enter, leave = np.full_like(column, np.inf), np.zeros_like(column)
    for (across, down, _, offset), front in zip(planes.transpose(1, 2, 0), facing.T, strict=True):
        nearness = fragments.by_solid(across.astype(np.float32)) * column
        nearness += fragments.by_row(
            (down[fragments.owner] * fragments.row + offset[fragments.owner]).astype(np.float32)
        )
        mask = fragments.by_solid(front)
        np.minimum(enter, nearness, out=enter, where=mask)
        np.maximum(leave, nearness, out=leave, where=~mask)
    return np.where((enter > leave) & (enter < np.inf), enter, 0)


def _ellipsoids(solids: Solids, to_screen: Floats, fragments: _Fragments) -> Floats:
    to_solid = np.linalg.inv(to_screen)
    quadric = to_solid.transpose(0, 2, 1) * (1, 1, 1, -1) @ to_solid
    quadric /= quadric[:, 2:3, 2:3]
    # About the projected centre the terms of the quadratic in nearness are small, and little cancels.
    centre = to_screen[:, :, 3] / to_screen[:, 3:, 3]
    pull = np.einsum("nij,nj->in", quadric, centre)
    x, y = (
        fragments.column - fragments.by_solid(centre[:, 0]),
        fragments.by_row(fragments.row - centre[fragments.owner, 1]),
    )
    xx, xy, yy, xq, yq = (fragments.by_solid(quadric[:, i, j]) for i, j in ((0, 0), (0, 1), (1, 1), (0, 2), (1, 2)))
    px, py, pq, inside = (fragments.by_solid(term) for term in (*pull[:3], (pull * centre.T).sum(0)))
    middle = xq * x + yq * y + pq
    chord = middle**2 - (x * (xx * x + 2 * (xy * y + px)) + y * (yy * y + 2 * py) + inside)
    hit = chord > -inside * _gaps(solids, fragments, x, y)
    return np.where(hit, fragments.by_solid(centre[:, 2]) - middle + np.sqrt(np.abs(chord)), 0)


def _gaps(solids: Solids, fragments: _Fragments, x: Floats, y: Floats) -> Floats:
    """Return the squared share of its diameter below which a ray slips through, which makes foliage ragged."""
    scale = fragments.by_solid(8 * np.minimum(solids.half[fragments.index, 0], 1.5) / np.maximum(fragments.width, 1))
    leafy = fragments.by_solid(solids.material[fragments.index] == Material.FOLIAGE)
    return leafy * np.maximum(0, 0.34 + 0.2 * noise(x * scale + fragments.by_solid(fragments.index), y * scale))


@dataclass(frozen=True)
class Surface:
    """N visible points, as float32 arrays whose last axis runs over them.

    Attributes:
        point: (3, N), metres, in the street.
        normal: (3, N), unit vectors, in the street.
        local: (3, N), −1 to 1 across the solid.
        half: (3, N), metres: half of the solid's size.
        axis: (N,), 0, 1 or 2: along which of the solid's own axes the face looks.
        colour: (3, N), sRGB from 0 to 1: that of the solid.
        style: (N,), 0 to 1: that of the solid.
        blur: (N,), metres: the width of a pixel at this depth.
    """

    point: Floats
    normal: Floats
    local: Floats
    half: Floats
    axis: Floats
    colour: Floats
    style: Floats
    blur: Floats

    def __getitem__(self, part: slice) -> "Surface":
        return Surface(**{name: values[..., part] for name, values in vars(self).items()})

    def across(self, values: Floats) -> Floats:
        """Return (N,): whichever of x and z in (3, N) runs along an upright face."""
        return np.where(self.axis == 0, values[2], values[0])


def surface_at(solids: Solids, counts: Integers, point: Floats, blur: Floats) -> Surface:
    """Return the surface at points, float32 (3, N), that are sorted by solid with `counts` of them on each."""

    def spread(values: np.ndarray) -> Floats:
        return np.repeat(np.moveaxis(values, 0, -1).astype(np.float32), counts, axis=-1)

    to_solid = spread(np.linalg.inv(solids.to_world)[:, :3])
    local = (to_solid[:, :3] * point).sum(1) + to_solid[:, 3]
    slope, reach = spread(solids.planes[:, ::2, 1] * (1, 0, 1)), spread(solids.planes[:, ::2, 3])
    outside = np.abs(local) + slope * local[1] + reach
    face = outside == outside.max(0)
    outward = np.sign(local) * face
    outward[1] += (slope * face).sum(0)
    outward = np.where(spread(solids.ellipsoid) > 0, local, outward)
    normal = (to_solid[:, :3] * outward[:, None]).sum(0)
    normal /= np.sqrt((normal * normal).sum(0))
    axis = np.maximum(face[1], face[2] * np.float32(2))
    return Surface(point, normal, local, spread(solids.half), axis, spread(solids.colour), spread(solids.style), blur)


_SHADOW_START = 8.0  # metres behind the camera from which the shadow map fans out


@dataclass(frozen=True)
class Weather:
    """The sun and the sky.

    Attributes:
        sun: The unit vector towards it.
        sunlight, skylight, zenith, horizon: float32 (3, 1), linear RGB.
        cloud: 0 for a clear sky to 1 for an overcast one.
        drift: Which part of the noise the clouds come from.
    """

    sun: Triple
    sunlight: Floats
    skylight: Floats
    zenith: Floats
    horizon: Floats
    cloud: float
    drift: float


def draw_weather(rng: Random) -> Weather:
    def blend(start: Triple | Floats, end: Triple, share: float) -> Floats:
        return (np.reshape(start, (3, 1)) * (1 - share) + np.reshape(end, (3, 1)) * share).astype(np.float32)

    elevation, azimuth, cloud = rng.uniform(0.3, 1.1), math.pi + rng.uniform(-2.2, 2.2), rng.random()
    sun = (math.cos(elevation) * math.sin(azimuth), math.sin(elevation), math.cos(elevation) * math.cos(azimuth))
    evening, grey = max(0.0, 1 - (elevation - 0.3) / 0.3), cloud**3
    return Weather(
        sun,
        sunlight=blend(blend((1.1, 1.02, 0.88), (1.3, 0.88, 0.52), evening), (0.06, 0.06, 0.06), grey),
        skylight=blend((0.42, 0.47, 0.57), (0.76, 0.78, 0.8), grey),
        zenith=blend((0.13, 0.32, 0.75), (0.5, 0.54, 0.6), grey),
        horizon=blend(blend((0.62, 0.75, 0.9), (0.95, 0.78, 0.62), evening), (0.76, 0.78, 0.8), grey),
        cloud=cloud,
        drift=rng.uniform(0, 16),
    )


def sky(weather: Weather, rays: Floats) -> Floats:
    """Return the light, float32 (3, N), that comes from the directions (3, N)."""
    x, y, z = rays / np.sqrt((rays * rays).sum(0))
    y = np.maximum(y, 0)
    clear = weather.zenith + (weather.horizon - weather.zenith) * np.exp(-4.5 * y)
    reach = 1.3 / (y + 0.2)
    puffs = smooth_noise(reach * x + weather.drift, reach * z - weather.drift) + 3.5 * weather.cloud - 1.6
    cover = np.clip(0.6 * puffs, 0, 1) * np.minimum(8 * y, 0.95)
    return clear + (0.35 * weather.horizon + 0.66 - 0.08 * puffs - clear) * cover


def illumination(weather: Weather, solids: Solids, surface: Surface, detail: int) -> Floats:
    """Return the light, float32 (3, N), that falls on the surface. The shadow map is `detail` cells high."""
    facing = np.maximum(np.array(weather.sun, dtype=np.float32) @ surface.normal, 0)
    point = surface.point + surface.normal * (0.05 + 3 * surface.blur)
    sunlit = _unshaded(solids, weather.sun, point, detail)
    low = np.clip(1 - surface.point[1] / 6, 0, 1)
    open_sky = (0.9 + 0.16 * surface.normal[1] + 0.06 * surface.normal[0]) * (1 - 0.15 * low)
    ground = surface.point[1] < 0.01
    open_sky[ground] *= _beside_vehicles(solids, surface.point[:, ground])
    return weather.sunlight * (facing * sunlit) + weather.skylight * open_sky


def _beside_vehicles(solids: Solids, point: Floats) -> Floats:
    """Return the ambient occlusion, float32 (N,), at points (3, N) of the road. Without it cars seem to float."""
    outside = np.full_like(point[0], np.inf)
    for to_solid in np.linalg.inv(solids.to_world[solids.material == Material.BODYWORK]).astype(np.float32):
        across, along = np.abs(to_solid[:3:2, :3] @ point + to_solid[:3:2, 3:]) - 1
        np.minimum(outside, np.maximum(across, 2.4 * along), out=outside)
    return np.clip(0.55 + 1.1 * outside, 0.12, 1)


def _unshaded(solids: Solids, sun: Triple, point: Floats, detail: int) -> Floats:
    """Return float32 (N,): 0 for points of (3, N) in shadow, and 1 for those in the sun."""
    # Points slide along the sun's rays to the ground, which is mapped in perspective: finest near the camera.
    rows, columns = detail, 2 * detail
    across, along = np.array([[1, -sun[0] / sun[1], 0, 0], [0, -sun[2] / sun[1], 1, _SHADOW_START]])
    view = np.array(
        [columns * (0.5 * across + 0.5 * along), (0, 0, 0, rows * (_SHADOW_START + 1)), (0, 1, 0, 1), along]
    )
    highest = rasterise(solids, view, (rows, columns))[1].ravel()
    projected = view[:, :3].astype(np.float32) @ point + view[:, 3:].astype(np.float32)
    column, row, height = projected[:3] / np.maximum(projected[3], 0.1)
    inside = (column >= 0) & (column < columns - 1) & (row < rows - 1)
    column, row = column * inside, row * inside
    left, top = np.floor(column), np.floor(row)
    cell, right, down = (top * columns + left).astype(np.intp), column - left, row - top
    a, b, c, d = (highest.take(cell + step) > height * 1.03 for step in (0, 1, columns, columns + 1))
    return 1 - inside * ((a * (1 - right) + b * right) * (1 - down) + (c * (1 - right) + d * right) * down)


# sRGB (3, N) from 0 to 1, and how much of the sky the surface mirrors.
Appearance = tuple[Floats, Floats | float]
_GLASS = (0.11, 0.14, 0.17)
_WHITE = (0.9, 0.9, 0.87)


def textures(street: Street) -> dict[Material, Callable[[Surface], Appearance]]:
    """Return the texture function of each material."""
    return {
        Material.PLAIN: lambda surface: (surface.colour, 0.02),
        Material.ASPHALT: partial(_asphalt, street),
        Material.PAVING: _paving,
        Material.LAWN: _lawn,
        Material.FOLIAGE: _foliage,
        Material.FACADE: _facade,
        Material.BODYWORK: _bodywork,
        Material.CABIN: _cabin,
        Material.WHEEL: _wheel,
        Material.SIGN: _sign,
    }


def _band(offset: Floats, half: Floats | float, blur: Floats | float) -> Floats:
    """Return the share of a pixel of width `blur` that lies within `half` of 0."""
    return np.maximum(np.minimum(np.minimum(half - np.abs(offset) + blur / 2, blur), 2 * half), 0) / blur


def _stripes(position: Floats, period: Floats | float, share: Floats | float, blur: Floats) -> Floats:
    """Return the share of a pixel that is covered by stripes centred on the multiples of `period`."""

    def integral(at: Floats) -> Floats:
        whole = np.floor(at)
        return whole * share + np.minimum(at - whole, share)

    middle, width = position / period + share / 2, blur / period
    return (integral(middle + width / 2) - integral(middle - width / 2)) / width


def _paint(colour: Floats, paint: Triple | Floats, cover: Floats) -> Floats:
    return colour + (np.asarray(paint, dtype=np.float32).reshape(3, -1) - colour) * cover


def _lengthwise(surface: Surface) -> Floats:
    """Return the metres of ground that a pixel covers along the street."""
    return surface.blur * (1 + np.abs(surface.point[2]) / 1.6)


def _asphalt(street: Street, surface: Surface) -> Appearance:
    (x, _, z), blur, long = surface.point, surface.blur, _lengthwise(surface)
    shift = 16 * surface.style
    grain = noise(x * 5 + shift, z * 5) / (1 + 40 * blur)
    wear = 0.04 * noise(x / 3 + shift, z / 9) + 0.04 * grain + 0.035 * np.cos(x * (4 * np.pi / LANE))
    start, stop = street.junction
    lines = _band(np.abs(x) - street.lanes * LANE, 0.06, blur) * (surface.style > 0.3)
    lines += _stripes(x, LANE, 0.045, blur) * (np.abs(x) < (street.lanes - 0.5) * LANE) * _stripes(z, 7, 0.45, long)
    lines *= (z < start - 4.5) | (z > stop)
    lines += _stripes(x, 1, 0.5, blur) * _band(z - start + 2.2, 1.5, long)
    return _paint(surface.colour * (1 + wear), _WHITE, lines * (0.55 + 0.35 * surface.style + 0.07 * grain)), 0.01


def _paving(surface: Surface) -> Appearance:
    (x, _, z), blur = surface.point, surface.blur
    joints = _stripes(x, 0.6, 0.06, blur) + _stripes(z, 0.6, 0.06, _lengthwise(surface))
    colour = surface.colour * (1 + 0.04 * noise(x / 2, z / 3) - 0.25 * joints)
    kerb = _band((1 - np.abs(surface.local[0])) * surface.half[0], 0.2, blur)
    return _paint(colour, (0.7, 0.69, 0.67), kerb), 0.0


def _lawn(surface: Surface) -> Appearance:
    x, _, z = surface.point
    colour = surface.colour * (1 + 0.12 * noise(x * 3, z * 2) / (1 + 10 * surface.blur))
    return _paint(colour, (0.52, 0.48, 0.3), np.clip(0.25 * noise(x / 4, z / 4), 0, 1)), 0.0


def _foliage(surface: Surface) -> Appearance:
    x, y, z = surface.point
    leaves = 0.13 * noise((x + 0.4 * z) * 3, y * 3) / (1 + 4 * surface.blur) + 0.13 * noise((x - 0.4 * z) * 0.7, y)
    return surface.colour * np.maximum(0.3, 0.95 + leaves + 0.14 * surface.local[1]), 0.0


def _facade(surface: Surface) -> Appearance:
    style, y, blur = surface.style, surface.point[1], surface.blur
    half = surface.across(surface.half)
    along, bay = (surface.across(surface.local) + 1) * half, 2 * half / np.round(2 * half / (2.3 + style))
    # Fronts along the street are seen at a slant, which widens a pixel on them.
    wide = blur * (1 + np.abs(surface.normal[0] * surface.point[2]) / (np.abs(surface.point[0]) + 1))
    shop = (y < 3.1) & (style * 7 % 1 > 0.45)
    width = np.where(shop, np.float32(0.78), 0.34 + 0.3 * (style * 13 % 1) ** 2)
    height, level = np.where(shop, np.float32(0.68), np.float32(0.5)), y - 1.95 + 0.35 * shop
    below_eaves = y < 2 * surface.half[1] - 0.7
    frame = _stripes(along - bay / 2, bay, width + 0.07, wide) * _stripes(level, 3.1, height + 0.07, blur) * below_eaves
    glass = _stripes(along - bay / 2, bay, width, wide) * _stripes(level, 3.1, height, blur) * below_eaves
    glass *= 1 - _stripes(along - bay / 2, bay, 0.025, wide)
    room = noise(np.floor(along / bay) * 3.7 + 50 * style, np.floor(y / 3.1) * 5.3)
    wall = (
        1 + 0.025 * noise(along / 2 + 16 * style, y / 4) - 0.22 * (y < 0.6) - 0.16 * _stripes(y - 3.2, 3.1, 0.05, blur)
    )
    colour = _paint(surface.colour * wall, _WHITE, frame * (style * 29 % 1))
    colour = _paint(colour, _GLASS, glass * (1 - np.clip(0.25 * room, 0, 0.5)))
    return colour, glass * (0.07 + 0.02 * room)


def _bodywork(surface: Surface) -> Appearance:
    (x, y, z), blur = surface.local, surface.blur / surface.half
    end, side = surface.axis == 2, surface.axis == 0
    arch = np.hypot((np.abs(z) - 0.62) * surface.half[2], surface.point[1] - 0.32)
    dark = _band(y + 1, 0.3, blur[1]) + side * (
        _band(arch, 0.41, surface.blur) + 0.5 * _stripes(z, 0.45, 0.02, blur[2])
    )
    dark += end * (z > 0) * _band(x, 0.45, blur[0]) * _band(y - 0.42, 0.26, blur[1])
    colour = _paint(surface.colour * (0.94 + 0.08 * y), (0.09, 0.09, 0.1), np.minimum(dark, 1))
    lamps = end * _band(np.abs(x) - 0.76, 0.2, blur[0]) * _band(y - 0.58, 0.22, blur[1])
    colour = _paint(_paint(colour, (1, 1, 0.95), lamps * (z > 0)), (0.85, 0.08, 0.06), lamps * (z < 0))
    return _paint(colour, _WHITE, end * _band(x, 0.28, blur[0]) * _band(y + 0.2, 0.17, blur[1])), 0.025 * (1 - dark)


def _cabin(surface: Surface) -> Appearance:
    (x, y, z), blur = surface.local, surface.blur / surface.half
    ends = (surface.axis == 2) * _band(x, 0.79 - 0.12 * y, blur[0])
    sides = (surface.axis == 0) * (_band(z, 0.72 - 0.2 * y, blur[2]) - _band(z, 0.03, blur[2]))
    glass = (ends + sides) * _band(y + 0.06, 0.8, blur[1])
    return _paint(surface.colour, _GLASS, glass), 0.025 + glass * (0.05 + 0.04 * y)


def _wheel(surface: Surface) -> Appearance:
    _, y, z = surface.local
    return _paint(surface.colour, (0.6, 0.61, 0.63), _band(np.hypot(y, z), 0.58, 3 * surface.blur)), 0.0


def _sign(surface: Surface) -> Appearance:
    (x, y, _), blur = surface.local, surface.blur / surface.half[0]
    square = _band(x, 0.62, blur) * _band(y, 0.16, blur)
    triangle = _band(x, 0.22 - 0.5 * y, blur) * (y > -0.72)
    disc = _band(np.hypot(x, y), 0.66, blur) - square
    return _paint(surface.colour, _WHITE, np.choose((2 * surface.style).astype(int), (square, triangle, disc))), 0.0
