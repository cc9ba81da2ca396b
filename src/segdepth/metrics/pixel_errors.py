from segdepth.metrics.score import PixelErrors  # noqa: F401
