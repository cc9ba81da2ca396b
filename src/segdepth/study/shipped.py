"""The plans that come with the package. Listing them needs no torch."""

from pathlib import Path


def shipped_plans() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).with_name("plans").glob("*.toml"))}
