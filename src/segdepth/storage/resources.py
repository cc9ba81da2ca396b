"""The recipes, plans and models that come with the package. Listing them needs no torch."""

from pathlib import Path

DEFAULT_MODEL = "indoor"
CARD_FILE = "README.md"
_PACKAGE = Path(__file__).parents[1]
MODELS = _PACKAGE / "models" / "bundled"


def bundled_models() -> dict[str, Path]:
    """Return the folder of each bundled model, by name."""
    return {card.parent.name: card.parent for card in sorted(MODELS.glob(f"*/{CARD_FILE}"))}


def shipped_recipes() -> dict[str, Path]:
    """Return the file of each built-in recipe, by name."""
    return _by_name("training/recipes/*.toml")


def shipped_plans() -> dict[str, Path]:
    """Return the file of each built-in study plan, by name."""
    return _by_name("study/plans/*.toml")


def _by_name(pattern: str) -> dict[str, Path]:
    return dict(sorted((file.stem, file) for file in _PACKAGE.glob(pattern)))
