"""Writes tiny datasets in each layout, from the layouts' documentation and without the code under test."""

import json
import struct
import zlib
from dataclasses import dataclass

import h5py
import numpy as np
from PIL import Image

SIZE = (6, 10)
RAIN = {
    1: "alpha_0.01_beta_0.005_dropsize_0.01",
    2: "alpha_0.02_beta_0.01_dropsize_0.005",
    3: "alpha_0.03_beta_0.015_dropsize_0.002",
}


@dataclass
class Truth:
    """What a reader must give: labels with -1 for void, and depth in metres with 0 for unknown."""

    image: np.ndarray
    labels: np.ndarray | None
    depth: np.ndarray | None


def truth(seed, classes=3):
    random = np.random.default_rng(seed)
    depth = random.integers(700, 9000, SIZE) / 1000
    depth[0, 1] = 0
    return Truth(random.integers(0, 256, (*SIZE, 3), np.uint8), random.integers(-1, classes, SIZE), depth)


def save(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(values, Image.Image):
        values.save(path, **options)
    elif path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".npz":
        np.savez_compressed(path, values)
    elif path.suffix == ".pfm":
        path.write_bytes(b"Pf\n%d %d\n-1.0\n" % values.shape[::-1] + values[::-1].astype("<f4").tobytes())
    else:
        Image.fromarray(values).save(path, **options)
    return path


def png(width, height, bits=8, colour_type=2, rows=b""):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)]
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def palette_picture(indices, colours):
    picture = Image.fromarray(np.asarray(indices, np.uint8))
    picture.putpalette(np.asarray(colours, np.uint8).tobytes())
    return picture


def millimetres(depth):
    return np.rint(depth * 1000).astype(np.uint16)


def describe(root, /, extra="", **keys):
    """Writes a dataset.toml; keys that are None are left out."""
    root.mkdir(parents=True, exist_ok=True)
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items() if value is not None]
    (root / "dataset.toml").write_text("\n".join([*lines, extra]), encoding="utf-8")
    return root


OWN = {
    "images": "rgb/{split}/{id}.png",
    "labels": "masks/{split}/{id}.png",
    "depth": "depth/{split}/{id}.png",
    "classes": ["floor", "wall", "robot"],
    "depth_unit": 0.001,
}
COLOURS = [[200, 0, 0], [0, 0, 0], [10, 20, 30]]


def own(root, ids=("f1", "f2", "f10"), split="test", *, extra="", **keys):
    """Index masks and millimetres, in the folders of `OWN`. Returns the truth by id."""
    describe(root, extra, **OWN | keys)
    examples = {id: truth([*f"{split}{id}".encode()]) for id in ids}
    for id, example in examples.items():
        save(root / "rgb" / split / f"{id}.png", example.image)
        save(root / "masks" / split / f"{id}.png", example.labels.astype(np.uint8))
        save(root / "depth" / split / f"{id}.png", millimetres(example.depth))
    return examples


def own_palette_and_pfm(root):
    examples = own(root, depth="depth/{split}/{id}.pfm", depth_unit=None)
    for id, example in examples.items():
        save(root / f"masks/test/{id}.png", palette_picture(example.labels, np.arange(768)[::-1] % 251))
        save(root / f"depth/test/{id}.pfm", np.where(example.depth > 0, example.depth, np.inf))
    return examples


def own_colour_and_tiff(root):
    examples = own(root, depth="depth/{split}/{id}.tif", depth_unit=0.01, colours=COLOURS, void=["#ffffff"])
    for id, example in examples.items():
        save(root / f"masks/test/{id}.png", np.array([*COLOURS, [255] * 3], np.uint8)[example.labels])
        save(root / f"depth/test/{id}.tif", np.where(example.depth > 0, example.depth * 100, np.nan).astype(np.float32))
    return examples


def own_mapped_list_and_npy(root):
    keys = {"images": "{id}.png", "labels": "{id}_mask.png", "depth": "{id}.npy", "depth_unit": None, "void": 0}
    describe(root, '[mapping]\n7 = "floor"\n26 = "wall"\n300 = "robot"\n[splits]\ntest = "test.txt"', **OWN | keys)
    examples = {id: truth(seed) for seed, id in enumerate(["hall/2", "hall/10", "yard/2", "unlisted"])}
    for id, example in examples.items():
        save(root / f"{id}.png", example.image)
        save(root / f"{id}_mask.png", np.array([7, 26, 300, 0], np.uint16)[example.labels])
        save(root / f"{id}.npy", np.where(example.depth > 0, example.depth, -1)[None])
    (root / "test.txt").write_text("yard/2\nhall/10\nhall/2\n")
    del examples["unlisted"]
    return examples


def cityscapes_frame(root, frame, split="val", baseline=0.209313, fx=2262.52):
    random = np.random.default_rng([*frame.encode()])
    pairs = np.array([(0, -1), (6, -1), (7, 0), (23, 10), (26, 13), (29, -1), (33, 18)])[random.integers(0, 7, SIZE)]
    disparity = random.integers(2000, 30000, SIZE)
    depth = baseline * fx / ((disparity - 1) / 256)
    disparity[0, :2], depth[0, :2] = (0, 1), 0
    example = Truth(random.integers(0, 256, (*SIZE, 3), np.uint8), pairs[..., 1], depth)

    stem = f"{split}/{frame.split('_')[0]}/{frame}"
    save(root / f"leftImg8bit/{stem}_leftImg8bit.png", example.image)
    save(root / f"gtFine/{stem}_gtFine_labelIds.png", pairs[..., 0].astype(np.uint8))
    save(root / f"gtFine/{stem}_gtFine_color.png", example.image)
    save(root / f"disparity/{stem}_disparity.png", disparity.astype(np.uint16))
    camera = root / f"camera/{stem}_camera.json"
    camera.parent.mkdir(parents=True, exist_ok=True)
    camera.write_text(
        json.dumps({"extrinsic": {"baseline": baseline, "z": 1.2}, "intrinsic": {"fx": fx, "fy": 2265.3}})
    )
    return example


def cityscapes(root):
    cityscapes_frame(root, "aachen_000000_000019", "train")
    return {
        "lindau_000003_000019": cityscapes_frame(root, "lindau_000003_000019"),
        "munster_000004_000123": cityscapes_frame(root, "munster_000004_000123", baseline=0.222126, fx=2268.36),
    }


def weather(root, name, example, split="val"):
    """Saves another image for a Cityscapes frame, as fog or rain does."""
    package = "leftImg8bit_foggy" if "foggy" in name else "leftImg8bit_rain"
    image = truth([*name.replace("_leftImg8bit", "").encode()]).image
    save(root / package / split / name.split("_")[0] / f"{name}.png", image)
    return Truth(image, example.labels, example.depth)


def foggy_cityscapes(root):
    examples = {
        f"{frame}_foggy_beta_{beta}": weather(root, f"{frame}_leftImg8bit_foggy_beta_{beta}", example)
        for frame, example in cityscapes(root).items()
        for beta in (0.005, 0.01, 0.02)
    }
    return {id: example for id, example in examples.items() if id.endswith("0.01")}


def rain_cityscapes(root):
    frame, example = next(iter(cityscapes(root).items()))
    examples = {
        f"{frame}_rain_{level}_pattern_{n}": weather(root, f"{frame}_leftImg8bit_rain_{level}_pattern_{n}", example)
        for level in RAIN.values()
        for n in (1, 2, 12)
    }
    return {id: example for id, example in examples.items() if RAIN[2] in id}


# Frames 1, 2 and 9 are in the official test split, and 3 to 8 and 10 in train.
NYU_TEST = ("00001", "00002", "00009")
# Raw id, class of 40 and class of 13, all from 1: void, wall, bed, otherstructure, otherfurniture, otherprop.
NYU_CLASSES = np.array([(0, 0, 0), (21, 1, 12), (157, 4, 1), (874, 38, 7), (892, 39, 6), (894, 40, 7)])


def _nyu_frames(count):
    for number in range(1, count + 1):
        example = truth(number, len(NYU_CLASSES))
        yield f"{number:05d}", example.image, NYU_CLASSES[example.labels], example.depth


def write_mat(root, images, raw_labels, depths, raw_depths=None):
    """Takes (N, H, W, ...) arrays, and stores them as MATLAB 7.3 does: behind a header, with their axes reversed."""
    root.mkdir(parents=True, exist_ok=True)
    with h5py.File(root / "nyu_depth_v2_labeled.mat", "w", userblock_size=512) as file:
        file["images"] = np.einsum("nhwc->ncwh", images)
        file["labels"] = np.einsum("nhw->nwh", raw_labels).astype(np.uint16)
        file["depths"] = np.einsum("nhw->nwh", depths).astype(np.float32)
        file["rawDepths"] = np.einsum("nhw->nwh", depths if raw_depths is None else raw_depths).astype(np.float32)


def nyu_mat(root, classes=40, count=10):
    ids, images, labels, depths = map(np.array, zip(*_nyu_frames(count), strict=True))
    write_mat(root, images, labels[..., 0], depths, depths * (depths < 5))
    examples = map(Truth, images, labels[..., 1 if classes == 40 else 2] - 1, depths)
    return {str(id): example for id, example in zip(ids, examples, strict=True) if id in NYU_TEST}


def nyu_vainf(root, classes=40):
    examples = {}
    for id, image, labels, depth in _nyu_frames(10):
        name = f"{'test' if id in NYU_TEST else 'train'}/{id}.png"
        save(root / "image" / name, image)
        save(root / "seg40" / name, (labels[..., 1] - 1).astype(np.uint8))
        save(root / "seg13" / name, (labels[..., 2] - 1).astype(np.uint8))
        save(root / "depth" / name, millimetres(depth))
        examples[id] = Truth(image, labels[..., 1 if classes == 40 else 2] - 1, depth)
    return {id: examples[id] for id in NYU_TEST}


def nyu_mtan(root):
    examples = {}
    for split, number in [("train", 0), ("val", 0), ("val", 2), ("val", 10)]:
        example = examples[str(number)] = truth([number, len(split)], 13)
        save(root / f"{split}/image/{number}.npy", example.image / 255)
        save(root / f"{split}/label/{number}.npy", example.labels.astype(np.float64))
        save(root / f"{split}/depth/{number}.npy", example.depth[..., None])
        save(root / f"{split}/normal/{number}.npy", np.zeros((*SIZE, 3)))
    return examples


def assert_holds(split, examples):
    """The split has exactly these examples, in this order."""
    assert split.ids == tuple(examples)
    for found, (id, expected) in zip(split, examples.items(), strict=True):
        assert found.id == id
        np.testing.assert_array_equal(found.image, expected.image)
        for values, wanted in ((found.labels, expected.labels), (found.depth, expected.depth)):
            assert (values is None) == (wanted is None)
            if wanted is not None:
                np.testing.assert_allclose(values.numpy(), wanted, rtol=1e-6)
