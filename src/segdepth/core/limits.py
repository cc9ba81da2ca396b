"""The sizes beyond which input is refused."""

from segdepth.core.errors import SegdepthError

MAX_PIXELS = 150_000_000
MAX_CLASSES = 4096
MAX_SAMPLES = 10_000  # of MC dropout, for each member
MAX_PROBABILITIES = 2**30  # classes × pixels of one full probability map: 4 GiB of float32


def check_pixels(height: int, width: int, source: object) -> None:
    """Refuse an image with more than `MAX_PIXELS`."""
    if height * width > MAX_PIXELS:
        raise SegdepthError(
            f"{source} has {width}×{height} pixels, and the limit is {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down or cut it into tiles."
        )


def check_class_limit(classes: int, source: object) -> None:
    """Refuse more than `MAX_CLASSES`."""
    if classes > MAX_CLASSES:
        raise SegdepthError(f"{source} has {classes} classes, and the limit is {MAX_CLASSES}. Merge some of them.")


def check_probabilities(classes: int, height: int, width: int, source: object) -> None:
    """Refuse a probability map with more than `MAX_PROBABILITIES` values."""
    if classes * height * width > MAX_PROBABILITIES:
        raise SegdepthError(
            f"The full probabilities of {source} are {classes} classes × {width}×{height} pixels, and the limit is "
            f"{MAX_PROBABILITIES:,} values. Use a smaller image; labels, depth and uncertainties have no such limit."
        )
