"""Draws overview.jpg beside this file, in about five minutes of a CPU core: python docs/pictures/draw_overview.py

The streets and the model stay in runs/picture, so a second run only draws.
"""

from pathlib import Path

import segdepth
from segdepth.data.streets import street_example, write_streets
from segdepth.viz.overview import draw_overview

WORK = Path("runs/picture")
SIZE = (224, 448)
SETTINGS = {
    "input.size": list(SIZE),
    "augment.crop": list(SIZE),
    "members": 2,
    "folds": 0,
    "keep": "last",
    "calibrate": False,
    "holdout.validation": 0,
    "holdout.calibration": 0,
}
STREET = 3  # a seed that no training frame has


def main():
    write_streets(WORK / "streets", train=140, test=0, size=SIZE)
    predictor = segdepth.train("own-data", WORK / "streets", SETTINGS, out=WORK / "model")
    image = street_example(STREET, SIZE).image
    overview = draw_overview(image, predictor(image), predictor.domain)
    overview.save(Path(__file__).with_name("overview.jpg"), quality=88, subsampling=0)


if __name__ == "__main__":
    main()
