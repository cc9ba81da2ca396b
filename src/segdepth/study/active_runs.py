"""Commands that work in one study's folder at the same time must agree on what each job is for.

Otherwise one would set aside a model, and train another in its place, while the other is about to score it.
"""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.storage.files import read_versioned_json, write_json
from segdepth.study.locks import hold, is_held
from segdepth.study.state import JOBS, is_damage

RUN_FORMAT = 1
_COMMANDS = "commands"
_WISHES = "wishes.json"
_REMEDY = "Wait for it, or choose another --out."


@contextmanager
def present(out: Path, wishes: Mapping[str, str]) -> Iterator[None]:
    """Tells later commands each job's `Records.wish`, and refuses to begin beside one that has another for a job.

    It tells first and looks afterwards, so of two that begin at once, at least one sees the other.
    """
    own = out / JOBS / _COMMANDS / f"{uuid.uuid4().hex[:12]}.lease"
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, own, ignore_errors=True)
        stack.enter_context(hold(own))
        write_json(own / _WISHES, {"format": RUN_FORMAT, "wishes": wishes})
        for theirs in _wishes_of_others(out, own):
            if names := [name for name, wish in wishes.items() if theirs.get(name, wish) != wish]:
                raise SegdepthError(f"Another segdepth is running {out} with other settings for {names[0]}. {_REMEDY}")
        yield


def require_alone(out: Path, change: str) -> None:
    """Before a `change` that would pull the ground from under any other command."""
    if _wishes_of_others(out):
        raise SegdepthError(f"Another segdepth is running {out}, so {change}. {_REMEDY}")


def _wishes_of_others(out: Path, own: Path | None = None) -> list[dict[str, str]]:
    """It also removes what killed commands have left. Call it with the study's folder claimed."""
    others = [folder for folder in (out / JOBS / _COMMANDS).glob("*.lease") if folder != own]
    return [wishes for wishes in map(_wishes, others) if wishes]


def _wishes(folder: Path) -> dict[str, str]:
    with suppress(FileNotFoundError):  # that command has just ended
        if not is_held(folder):
            shutil.rmtree(folder, ignore_errors=True)
            return {}
    try:
        return read_versioned_json(folder / _WISHES, RUN_FORMAT)["wishes"]
    except SegdepthError as error:
        if not is_damage(error):
            raise
        return {}  # one that has not told yet is going to see ours
