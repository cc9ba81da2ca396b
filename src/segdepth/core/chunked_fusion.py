"""Moved to `core.fusion`."""

from segdepth.core.fusion import fuse, fuse_growing

__all__ = ["fuse", "fuse_growing"]
