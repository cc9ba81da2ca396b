"""Generated street scenes with exact labels and depth, for the demo and for tests. They are not real data."""

from segdepth.data.streets.dataset import street_example, write_streets
from segdepth.data.streets.world import DOMAIN

__all__ = ["DOMAIN", "street_example", "write_streets"]
