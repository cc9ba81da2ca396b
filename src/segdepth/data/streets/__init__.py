"""Generated street scenes with exact labels and depth, for the demo and for tests. They are not real data."""

from segdepth.data.streets.classes import DOMAIN
from segdepth.data.streets.frame import street_example
from segdepth.data.streets.writing import write_streets

__all__ = ["DOMAIN", "street_example", "write_streets"]
