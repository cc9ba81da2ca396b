"""Generated streets as examples, and as a dataset on disk."""

import json
from pathlib import Path
from random import Random

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from segdepth.core.config import differences
from segdepth.core.devices import derive_seed
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, Example
from segdepth.core.progress import track
from segdepth.data import description
from segdepth.data.streets.render import (
    Surface,
    Weather,
    draw_weather,
    illumination,
    rasterise,
    sky,
    surface_at,
    textures,
)
from segdepth.data.streets.world import (
    DOMAIN,
    SKY,
    CarCamera,
    Floats,
    Integers,
    Solids,
    Street,
    build_solids,
    place_camera,
    plan_street,
)
from segdepth.storage.files import PARTIAL_PREFIX, atomic, check_format, read_json, read_toml, write_json, write_text

FORMAT = 1  # of generated.json
MAX_SIDE = 2048
_FOLDERS = ("image", "labels", "depth")
_DEPTH_UNIT = 0.002
_STORED_VOID = 255
_FARTHEST = 130.0  # metres; beyond it, depth is missing
_BASELINE = 0.22  # metres between the two cameras of the stereo rig whose blind spots the depth has


def street_example(seed: int, size: tuple[int, int] = (96, 192)) -> Example:
    """Generate a street of `size` (height, width). A seed gives the same street at every size.

    Labels and depth are exact at each pixel's centre. Bins and cabinets are void. Depth is missing in the sky, beyond
    130 m, and where the second camera of a stereo pair could not see.
    """
    _check_size(size)
    rng = Random(f"street {seed}")
    street, weather = plan_street(rng), draw_weather(rng)
    camera = place_camera(rng, street)
    solids = Solids(sorted(build_solids(rng, street), key=lambda solid: solid.material))

    owner, nearness = rasterise(solids, camera.view(size), size)
    image = _photograph(rng, _radiance(street, weather, camera, solids, owner, nearness))
    labels = np.where(owner < 0, SKY, solids.label[owner]).astype(np.int16)
    depth = _stereo_depth(nearness, camera.focal_pixels(size))
    return Example(
        f"street-{seed}",
        torch.from_numpy(image),
        torch.from_numpy(labels),
        torch.from_numpy(depth),
        camera=camera.intrinsics(size),
    )


def _check_size(size: tuple[int, int]) -> None:
    if len(size) != 2 or not all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in size):
        raise SegdepthError(f"size = {size} cannot be generated. Give a height and a width from 1 to {MAX_SIDE}.")


def _radiance(
    street: Street, weather: Weather, camera: CarCamera, solids: Solids, owner: Integers, nearness: Floats
) -> Floats:
    """Return the light that reaches each pixel, as float32 (3, H, W) in linear RGB."""
    size = (owner.shape[0], owner.shape[1])
    rays = camera.rays(size)
    # Sorted by solid, the pixels of each material lie side by side.
    order = np.argsort(owner.ravel().astype(np.int16), kind="stable")
    counts = np.bincount(owner.ravel() + 1, minlength=len(solids.label) + 1)
    empty, hit = order[: counts[0]], order[counts[0] :]
    depth = 1 / nearness.take(hit)
    point = rays.take(hit, axis=1) * depth + np.array([[camera.x], [camera.height], [0]], dtype=np.float32)
    surface = surface_at(solids, counts[1:], point, depth / camera.focal_pixels(size))

    colour, gloss = _texture(street, surface, np.repeat(solids.material, counts[1:]))
    light = colour * colour * illumination(weather, solids, surface, max(8, size[0] * 2 // 3))
    light += gloss * (weather.horizon + weather.zenith) / 2
    light += (weather.horizon - light) * (1 - np.exp(-depth / 700))
    rays[:, order] = np.concatenate([sky(weather, rays.take(empty, axis=1)), light], axis=1)
    return rays.reshape(3, *size)


def _texture(street: Street, surface: Surface, materials: Integers) -> tuple[Floats, Floats]:
    colour, gloss = np.empty_like(surface.colour), np.empty_like(surface.blur)
    for material, texture in textures(street).items():
        part = slice(*np.searchsorted(materials, (material, material + 1)))
        colour[:, part], gloss[part] = texture(surface[part])
    return colour, gloss


def _photograph(rng: Random, radiance: Floats) -> np.ndarray:
    """Convert radiance to uint8 (H, W, 3), with a camera's exposure, colour cast, softness and grain."""
    exposure = rng.uniform(0.95, 1.6)
    gain = np.array([exposure * rng.uniform(0.965, 1.035) for _ in range(3)], dtype=np.float32)[:, None, None]
    light = np.maximum(ndimage.gaussian_filter(radiance, 0.5, radius=1, axes=(1, 2)) * gain, 0)
    grain = np.random.default_rng(rng.getrandbits(64)).random(light.shape, dtype=np.float32) - 0.5
    image = 255 * np.tanh(light) ** 0.58 + rng.uniform(2, 9) * grain
    return np.ascontiguousarray(np.clip(image, 0, 255).astype(np.uint8).transpose(1, 2, 0))


def _stereo_depth(nearness: Floats, focal: float) -> Floats:
    """Return depth as float32 (H, W) in metres, with 0 where a stereo rig could not measure it."""
    in_right_image = np.arange(nearness.shape[1], dtype=np.float32) - focal * _BASELINE * nearness
    leftmost_after = np.minimum.accumulate(in_right_image[:, ::-1], axis=1)[:, ::-1]
    known = (nearness > 1 / _FARTHEST) & (in_right_image <= leftmost_after) & (in_right_image > -0.5)
    return np.divide(1, nearness, out=np.zeros_like(nearness), where=known)


def write_streets(folder: Path, *, train: int, test: int, size: tuple[int, int] = (96, 192), seed: int = 0) -> None:
    """Write the splits train and test, then dataset.toml. The same call finishes or keeps its earlier work."""
    _check_size(size)
    counts = {"train": train, "test": test}
    for split, count in counts.items():
        if count < 0:
            raise SegdepthError(f"{split} = {count} is no number of frames. Give 0 or more.")
    _open_folder(folder, counts | {"size": list(size), "seed": seed})

    # A finished folder whose dataset.toml names no cameras stays as it is.
    with_cameras = not (folder / "dataset.toml").exists() or "camera" in read_toml(folder / "dataset.toml")
    frames = [(split, index) for split, count in counts.items() for index in range(count)]
    for split, index in track(frames, "Generating streets"):
        paths = [folder / role / split / f"{split}-{index:05}.png" for role in _FOLDERS]
        camera_file = folder / "camera" / split / f"{split}-{index:05}.json"
        if not all(path.exists() for path in paths) or (with_cameras and not camera_file.exists()):
            example = street_example(derive_seed(seed, split, index), size)
            _write_example(example, paths)
            if with_cameras and example.camera:
                write_json(camera_file, example.camera.to_json())
    if not (folder / "dataset.toml").exists():
        write_text(folder / "dataset.toml", _description())


def _open_folder(folder: Path, settings: dict[str, object]) -> None:
    """Record the settings in a new folder, or check that they are those of the streets that it holds."""
    record = folder / "generated.json"
    if record.exists():
        earlier = read_json(record)
        check_format(earlier.pop("format", FORMAT), FORMAT, record)
        if changes := differences(earlier, settings):
            raise SegdepthError(f"{folder} holds other streets: {'; '.join(changes)}. Delete it or choose another.")
    elif folder.is_file() or any(not entry.name.startswith(PARTIAL_PREFIX) for entry in folder.glob("*")):
        raise SegdepthError(f"{folder} is not an empty folder. Choose a new one for the generated streets.")
    else:
        write_json(record, {"format": FORMAT, **settings})


def _write_example(example: Example, paths: list[Path]) -> None:
    assert example.labels is not None and example.depth is not None
    labels = example.labels.masked_fill(example.labels == VOID, _STORED_VOID).numpy().astype(np.uint8)
    depth = np.round(example.depth.numpy() / _DEPTH_UNIT).astype(np.uint16)
    for path, values in zip(paths, (example.image.numpy(), labels, depth), strict=True):
        with atomic(path) as temporary:
            Image.fromarray(values).save(temporary, compress_level=1)


def _description() -> str:
    keys = {
        "format": description.FORMAT,
        "name": DOMAIN.name,
        "images": "image/{split}/{id}.png",
        "labels": "labels/{split}/{id}.png",
        "depth": "depth/{split}/{id}.png",
        "camera": "camera/{split}/{id}.json",
        "void": [_STORED_VOID],
        "depth_unit": _DEPTH_UNIT,
        "depth_range": DOMAIN.depth_range,
        "classes": DOMAIN.classes,
        "colours": DOMAIN.colours,
    }
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in keys.items()]
    return "# Generated by segdepth. These are not photographs.\n" + "".join(lines)
