"""How far away a dataset's scenes are, and every pixel of one of them."""

import math

import numpy as np
from scipy import ndimage

from segdepth.core.domain import ANY_DEPTH
from segdepth.core.scene import Example, valid_depth
from segdepth.data.dataset import Split

_SAMPLED_FRAMES = 32
_SAMPLED_PIXELS = 20_000  # of each frame, roughly
_OUTDOORS = 8.0  # metres of median depth, from which a dataset is taken to have a sky
_AROUND = [(math.sin(step * math.pi / 4), math.cos(step * math.pi / 4)) for step in range(8)]


def median_depth(split: Split) -> float | None:
    """Metres, over the valid pixels of a few evenly spaced frames; None if they have none."""
    by_id = sorted(range(len(split)), key=split.ids.__getitem__)
    count = min(len(split), _SAMPLED_FRAMES)
    samples = [np.empty(0)]
    for scene in split.subset(by_id[(2 * step + 1) * len(split) // (2 * count)] for step in range(count)):
        if scene.depth is not None:
            valid = scene.depth[valid_depth(scene.depth, split.domain.depth_range or ANY_DEPTH)]
            samples.append(valid[:: 1 + len(valid) // _SAMPLED_PIXELS].numpy().copy())
    values = np.concatenate(samples)
    # Four digits are more than the sample can tell, and they read well where they are recorded.
    return float(f"{np.median(values):.4g}") if values.size else None


def dense_depth(scene: Example, sky_class: int | None, median: float) -> np.ndarray:
    """float32 (H, W), metres: the truth with its holes filled, and infinite in the sky.

    A frame whose depth is one single hole lies at the dataset's `median`.
    """
    assert scene.depth is not None
    image, depth = scene.image.numpy(), scene.depth.numpy().copy()
    known = valid_depth(scene.depth, ANY_DEPTH).numpy()
    if sky_class is not None and scene.labels is not None:
        sky = scene.labels.numpy() == sky_class
    else:
        sky = _unlabelled_sky(image, known) if median >= _OUTDOORS else np.zeros_like(known)
    known &= ~sky
    holes = ~(known | sky)
    if holes.any():
        depth[holes] = _fill(image, depth, known, holes) if known.any() else median
    depth[sky] = np.inf
    return depth


def _unlabelled_sky(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """What has no depth, is among the brighter half in blue, and reaches the top edge."""
    regions, _ = ndimage.label(~known & (image[..., 2] >= np.median(image[..., 2])))
    return np.isin(regions, regions[0][regions[0] > 0])


def _fill(image: np.ndarray, depth: np.ndarray, known: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """Depths for the holes, each a mean of known pixels around it that favours the near and the like-coloured.

    The nearest known pixel alone would give a halo, since a stereo hole beside an object belongs to its background.
    """
    nearest = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    rows, columns = np.nonzero(holes)
    colours = image[rows, columns].astype(np.float32)
    radii = [max(2, share * math.hypot(*depth.shape)) for share in (0.005, 0.02)]
    total, weights = np.zeros((2, len(rows)))
    for down, across in {(0, 0)} | {(round(radius * y), round(radius * x)) for radius in radii for y, x in _AROUND}:
        y, x = nearest[:, (rows + down).clip(0, depth.shape[0] - 1), (columns + across).clip(0, depth.shape[1] - 1)]
        unlike = np.abs(image[y, x] - colours).sum(1, dtype=np.float64)
        weight = np.exp(-unlike / 20) / np.hypot(y - rows, x - columns)
        # Inverse depth is linear across a plane.
        total += weight / depth[y, x]
        weights += weight
    return weights / total
