"""The recipes, plans and models that come with the package. Listing them needs no torch."""

from pathlib import Path

DEFAULT_MODEL = "indoor"
CARD_FILE = "README.md"
_PACKAGE = Path(__file__).parents[1]
MODELS = _PACKAGE / "models" / "bundled"


def bundled_models() -> dict[str, Path]:
    """Return the folder of each bundled model, by name. `indoor` is another name for `indoor-fast`."""
    folders = {card.parent.name: card.parent for card in sorted(MODELS.glob(f"*/{CARD_FILE}"))}
    return {DEFAULT_MODEL: MODELS / "indoor-fast"} | folders


def shipped_recipes() -> dict[str, Path]:
    """Return the file of each built-in recipe, by name."""
    return {file.stem: file for file in sorted(_PACKAGE.glob("training/recipes/*.toml"))}


def shipped_plans() -> dict[str, Path]:
    """Return the file of each built-in study plan, by name."""
    return {file.stem: file for file in sorted(_PACKAGE.glob("study/plans/*.toml"))}
