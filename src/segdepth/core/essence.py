"""How settings enter whatever decides that stored work is still valid: a claim on a folder, a job's key, a digest.

A setting at its default is left out. So a later release may add a setting, with a default that does what was done
before, and all stored work stays valid. It may never change a default, and no release's version belongs in an essence.
"""

from collections.abc import Collection
from typing import Any

from segdepth.core.settings import Settings


def fingerprint(settings: Settings, *, without: Collection[str] = ()) -> dict[str, Any]:
    """As JSON, the values that differ from their defaults. `without` names the keys that do not shape the result."""
    return settings.model_dump(mode="json", exclude=set(without), exclude_defaults=True)
