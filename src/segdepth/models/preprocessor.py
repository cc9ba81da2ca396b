"""What a checkpoint's preprocessor file says about its input."""

from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt

from segdepth.core.errors import SegdepthError
from segdepth.core.files import read_json
from segdepth.core.settings import Settings, parse
from segdepth.models.hub import PREPROCESSOR

# Far beyond any real value, and near enough to 1 that what is derived from them is finite in float32.
_Mean = Annotated[float, Field(ge=-1e6, le=1e6)]
_Scale = Annotated[float, Field(ge=1e-6, le=1e6)]


class Normalisation(Settings):
    """Per channel, for RGB values from 0 to 1. The defaults are ImageNet's."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)


class Preprocessor(Settings):
    """The keys that matter here, with the defaults of SegFormer's processor."""

    model_config = ConfigDict(extra="ignore")

    do_rescale: bool = True
    rescale_factor: _Scale = 1 / 255
    do_normalize: bool = True
    image_mean: _Mean | tuple[_Mean, _Mean, _Mean] = Normalisation().mean
    image_std: _Scale | tuple[_Scale, _Scale, _Scale] = Normalisation().std
    do_resize: bool = True
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | dict[str, PositiveInt | None] = 512
    resample: Annotated[int, Field(ge=0, le=5)] = 2

    @property
    def normalisation(self) -> Normalisation:
        span = 255 * (self.rescale_factor if self.do_rescale else 1)
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        return Normalisation(mean=_per_channel(mean, span), std=_per_channel(std, span))

    def height_and_width(self, source: object) -> tuple[int, int]:
        if isinstance(self.size, int):
            return self.size, self.size
        height, width = self.size if isinstance(self.size, tuple) else (self.size.get("height"), self.size.get("width"))
        if not height or not width:
            raise SegdepthError(f"{source} has the size {self.size}. Give it a height and a width.")
        return height, width


def read_preprocessor(folder: Path) -> Preprocessor:
    """Without the file: ImageNet's normalisation, and no resizing."""
    file = folder / PREPROCESSOR
    if not file.exists():
        return Preprocessor(do_resize=False)
    return parse(Preprocessor, {key: value for key, value in read_json(file).items() if value is not None}, file)


def _per_channel(values: float | tuple[float, float, float], span: float) -> tuple[float, float, float]:
    red, green, blue = values if isinstance(values, tuple) else (values,) * 3
    return red / span, green / span, blue / span
