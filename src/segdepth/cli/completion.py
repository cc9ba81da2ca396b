"""What the Tab key offers for a value. Where nothing here matches, the shell completes paths."""

import glob
from collections.abc import Callable, Iterable

from segdepth.storage.resources import bundled_models, shipped_plans, shipped_recipes


def among(*choices: str) -> Callable[[], list[str]]:
    """Return a completer that offers these choices."""
    return lambda: list(choices)


def recipes(incomplete: str) -> list[str]:
    return _with_files(shipped_recipes(), incomplete)


def plans(incomplete: str) -> list[str]:
    return _with_files(shipped_plans(), incomplete)


def models(incomplete: str) -> list[str]:
    """Offer the bundled models, unless a path matches: most models are folders, which any offer would hide."""
    return [] if _paths(incomplete) else list(bundled_models())


def _with_files(names: Iterable[str], incomplete: str) -> list[str]:
    """Offer the matching names and TOML files. Any offer turns the shell's own completion of paths off."""
    matching = [name for name in names if name.startswith(incomplete)]
    return matching and matching + _paths(incomplete, ".toml")


def _paths(start: str, ending: str = "") -> list[str]:
    return sorted(glob.glob(f"{glob.escape(start)}*{ending}"))  # noqa: PTH207 (Path.glob takes no absolute pattern)
