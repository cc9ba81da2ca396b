"""What an overview and the terminal say in words about a prediction."""

from segdepth.core.prediction import Prediction

COST_OF_NO_CAMERA = "the depth's scale is a guess, with wider intervals and fewer trusted pixels"
CAMERA_NOT_USED = "This model's depth does not depend on it."


def camera_note(prediction: Prediction) -> str:
    """Say which camera the depth belongs to. It is empty for a prediction without depth."""
    if prediction.depth is None:
        return ""
    if prediction.camera:
        if prediction.calibration and prediction.calibration.ignores_camera:
            return f"Camera: {prediction.camera.describe()}. {CAMERA_NOT_USED}"
        return f"Camera: {prediction.camera.describe()}."
    if prediction.calibration and prediction.calibration.lenses:
        return f"No camera is known, so {COST_OF_NO_CAMERA}."
    return "No camera is known."


def trust_warnings(prediction: Prediction) -> list[str]:
    """Say why an unbatched prediction has no trusted pixels, or why they cannot be relied on."""
    calibration, warnings = prediction.calibration, []
    if calibration is None:
        return []
    # Known depths can make pixels trusted that the model alone would not.
    keeps_depths = prediction.depth_trusted is not None and bool(prediction.depth_trusted.any())
    if calibration.familiarity and prediction.unfamiliar:
        if not calibration.familiarity.clears_masks:
            consequence = "the uncertainties may be too low"
        elif keeps_depths:
            consequence = "only what the known depths confirm is trusted"
        else:
            consequence = "no pixel is trusted"
        warnings.append(f"Unfamiliar image: it is unlike the training data, so {consequence}.")
    if prediction.depth_trusted is not None and not keeps_depths:
        if prediction.camera and not calibration.covers(prediction.camera):
            warnings.append("No depth is trusted: the lens is outside the range that the model was calibrated for.")
        elif calibration.depth_trust and calibration.depth_trust.threshold is None:
            warnings.append("No depth is trusted: the calibration could not meet its risk for such images.")
    return warnings
