"""Where the parts of one scene are stored, and reading them together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from segdepth.core.errors import SegdepthError
from segdepth.core.scene import Example


@dataclass(frozen=True)
class MapFile:
    """
    Attributes:
        path: The file of an image, a mask or a depth map.
        read: Gives that part of a `Example` from `path`.
        remedy: What to tell the user if a file is missing.
        needs: Further files that `read` opens.
    """

    path: Path
    read: Callable[[Path], Tensor]
    remedy: str = "Restore the file."
    needs: tuple[Path, ...] = ()

    @property
    def missing(self) -> list[Path]:
        return [path for path in (self.path, *self.needs) if not path.exists()]


@dataclass(frozen=True)
class ExampleFiles:
    """A scene on disk.

    Attributes:
        name: Stands in for the image's file name where frames share one file.
        original: Names the photograph that it was made from, where a split has several versions of one.
    """

    id: str
    image: MapFile
    labels: MapFile | None = None
    depth: MapFile | None = None
    name: str = ""
    original: str = ""

    @property
    def image_name(self) -> str:
        return self.name or self.image.path.stem

    def missing(self) -> Iterator[str]:
        """One message for each file that is not there."""
        for role, part in self._parts().items():
            for path in part.missing:
                owner = f"frame {self.id}" if role == "image" else self.image.path
                yield f"{path} is missing, and is needed for the {role} of {owner}. {part.remedy}"

    def inspect(self) -> tuple[Example | None, list[str]]:
        """The scene if nothing is wrong with it, and a message for each thing that is."""
        problems, maps = list(self.missing()), {}
        for role, part in self._parts().items():
            try:
                if not part.missing:
                    maps[role] = part.read(part.path)
            except SegdepthError as error:
                problems.append(str(error))
        problems.extend(self._mismatches(maps))
        return None if problems else Example(self.id, maps["image"], maps.get("labels"), maps.get("depth")), problems

    def _parts(self) -> dict[str, MapFile]:
        parts = {"image": self.image, "labels": self.labels, "depth": self.depth}
        return {role: part for role, part in parts.items() if part is not None}

    def _mismatches(self, maps: dict[str, Tensor]) -> Iterator[str]:
        if "image" not in maps:
            return
        height, width = maps["image"].shape[:2]
        for role, values in maps.items():
            if values.shape[:2] != (height, width):
                remedy = "Save both at one size."
                if values.shape == (width, height):
                    remedy = "An image is turned upright by its EXIF tag, so turn its truth upright too."
                yield (
                    f"{self._parts()[role].path} has {values.shape[1]}×{values.shape[0]} pixels, "
                    f"but its image {self.image.path} has {width}×{height}. {remedy}"
                )
