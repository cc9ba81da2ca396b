"""Images on disk to predictions on disk."""

import errno
import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from segdepth.core.arrays import write_prediction
from segdepth.core.errors import SegdepthError
from segdepth.core.files import atomic
from segdepth.core.limits import check_probabilities
from segdepth.core.output import OutputFolder, claim
from segdepth.core.prediction import Prediction
from segdepth.core.progress import track
from segdepth.data.images import open_picture, read_image
from segdepth.inference.index import Index, file_digest
from segdepth.inference.maps import write_labels, write_mask, write_measure
from segdepth.inference.naming import ENDINGS
from segdepth.inference.predictor import Predictor, calibration_of
from segdepth.report.overview import draw_overview

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How many images were predicted, were there already, could not be read, and are unfamiliar to the model."""

    written: int
    kept: int
    failed: int
    unfamiliar: int = 0


def predict_files(
    predictor: Predictor,
    images: Mapping[str, Path],
    out: Path,
    *,
    arrays: bool = False,
    overview: bool = True,
    overwrite: bool = False,
) -> Outcome:
    """Adds the images, by id, to `out`. One that cannot be read is logged as an error, and the others are done."""
    domain = predictor.domain
    kinds = ["labels", "entropy"] * bool(domain.classes) + ["depth", "depth_std"] * domain.has_depth
    if fitted := calibration_of(predictor):
        kinds += ["labels_trusted"] * bool(fitted.class_trust) + ["depth_trusted"] * bool(fitted.depth_trust)
    kinds += ["overview"] * overview + ["arrays"] * arrays
    with claim(out, "predict", {}, overwrite=overwrite, adds=True) as folder:
        index = Index(folder, predictor)
        todo = {id: file for id, file in images.items() if not index.is_done(id, file, kinds, overwrite)}
        if arrays and todo:
            _require_room(predictor, todo, out)
        index.forget_outdated(todo)
        failed = 0
        try:
            for id, file in track(todo.items(), "Predicting"):
                try:
                    digest, image = file_digest(file), read_image(file)
                    index.add(id, file, digest, image, _write(predictor, image, folder, id, kinds))
                except SegdepthError as error:
                    log.error("%s", error)
                    failed += 1
                except OSError as error:
                    if error.errno != errno.ENAMETOOLONG:  # any other, such as a full disk, would hit every image
                        raise
                    log.error("The results of %s would have too long a name. Rename it.", file)
                    failed += 1
        finally:
            index.save()
    unfamiliar = sum(index.images.get(id, {}).get("unfamiliar") is True for id in images)
    return Outcome(len(todo) - failed, len(images) - len(todo), failed, unfamiliar)


def _write(predictor: Predictor, image: Tensor, folder: OutputFolder, id: str, kinds: list[str]) -> dict[str, Any]:
    domain = predictor.domain
    if "arrays" in kinds:
        check_probabilities(len(domain.classes), image.shape[0], image.shape[1], f"the image {id}")
    paths = {kind: folder.file(id + ENDINGS[kind]) for kind in kinds}
    prediction = predictor(image)
    files: dict[str, Any] = {kind: {"file": id + ENDINGS[kind]} for kind in kinds}
    if prediction.labels is not None:
        write_labels(paths["labels"], prediction.labels, domain)
    for kind, (values, unit, finest, room) in _measures(prediction, domain.depth_range).items():
        if not values.isfinite().all():
            raise SegdepthError(f"The {kind} of the image {id} is not finite: the model's weights may be damaged.")
        files[kind] |= {"unit": unit, "step": write_measure(paths[kind], values, unit, finest, room)}
    for kind in ("labels_trusted", "depth_trusted"):
        if kind in kinds:
            write_mask(paths[kind], getattr(prediction, kind))
    if "overview" in kinds:
        with atomic(paths["overview"]) as temporary:
            draw_overview(image, prediction, domain).save(temporary, compress_level=1)
    if "arrays" in kinds:
        write_prediction(paths["arrays"], prediction)
    return _alarm(prediction, id) | {"files": files}


def _alarm(prediction: Prediction, id: str) -> dict[str, Any]:
    if prediction.unfamiliar is None or prediction.unfamiliarity is None:
        # With too few frames for an alarm, only never raising one keeps the rate of false alarms.
        return {"unfamiliar": False, "unfamiliarity": None} if prediction.calibration else {}
    if unfamiliar := bool(prediction.unfamiliar):
        log.warning("The image %s is unlike the model's training data, so its uncertainties may be too low.", id)
    return {"unfamiliar": unfamiliar, "unfamiliarity": round(float(prediction.unfamiliarity), 4)}


def _measures(
    prediction: Prediction, depths: tuple[float, float] | None
) -> dict[str, tuple[Tensor, str, float, float]]:
    measures = {}
    if prediction.entropy is not None:
        measures["entropy"] = prediction.entropy, "nat", 1e-4, 0.0
    if depths and prediction.depth is not None and prediction.depth_var is not None:
        measures["depth"] = prediction.depth, "m", 1e-3, depths[1]
        measures["depth_std"] = prediction.depth_var.sqrt(), "m", 1e-3, depths[1]
    return measures


def _require_room(predictor: Predictor, images: Mapping[str, Path], out: Path) -> None:
    classes, pixels = len(predictor.domain.classes), 0
    for file in images.values():
        try:
            with open_picture(file) as picture:
                pixels += picture.width * picture.height
        except SegdepthError:
            continue  # it is reported when its turn comes
    needed = 4 * pixels * (classes + bool(classes) + 3 * predictor.domain.has_depth)
    free = shutil.disk_usage(out).free
    amounts = f"The arrays need {_size(needed)}, and {_size(free)} are free in {out}."
    if needed > free:
        raise SegdepthError(f"{amounts} Choose another --out, or leave out --arrays.")
    log.info("%s", amounts)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"
