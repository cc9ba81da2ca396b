"""`segdepth cache`: the features of frozen encoders on disk."""

from typing import Annotated

from typer import Argument, Typer

from segdepth.cli import console

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="List or clear the cached features of frozen encoders.")


@app.command("list")
def list_() -> None:
    """Show what is cached, and where."""
    from segdepth.inference.cache import cache_root, list_cache

    rows = [[info.key, info.about, str(info.images), f"{info.size / 1e6:,.1f}"] for info in list_cache()]
    if rows:
        console.print_table(["key", "encoder", "images", "MB"], rows)
    console.say(f"The cache is in {cache_root()}" + ("" if rows else ", and is empty."))


@app.command()
def clear(
    keys: Annotated[list[str] | None, Argument(metavar="KEY", help="From `segdepth cache list`. Default: all.")] = None,
) -> None:
    """Delete cached features. They are computed again when they are needed."""
    from segdepth.inference.cache import clear_cache

    console.say(f"Freed {sum(info.size for info in clear_cache(keys or [])) / 1e6:,.1f} MB.")
