from segdepth.api.scorer import Scorer  # noqa: F401
