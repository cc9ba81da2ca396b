"""The loss log: a CSV file, and TensorBoard's events on request."""

import csv
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.storage.files import write_text, writing
from segdepth.storage.run_dir import RunDir

FORMAT = 1
LOG_FILE = "log.csv"
Record = Callable[[int, Mapping[str, float | None]], None]


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise SegdepthError("tensorboard = true needs the package tensorboard. Install it, or set that key to false.")


@contextmanager
def open_log(folder: RunDir, member: int, done: int, terms: Iterable[str], tensorboard: bool) -> Iterator[Record]:
    """Yield `record(step, values)`, which appends a row. Rows that a killed run wrote after step `done` are dropped."""
    file = folder.file(LOG_FILE)
    columns = ("member", "step", "epoch", "head", "learning_rate", "loss", *terms, "miou", "rmse", "delta1", "format")
    rows = ",".join(columns), *_rows_through(file, len(columns), member, done)
    write_text(file, "".join(f"{line}\n" for line in rows))
    with ExitStack() as stack:
        writer = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            events = folder.inside(f"tensorboard/member-{member}")
            earlier = set(events.path.glob("*"))
            writer = stack.enter_context(SummaryWriter(events.path, purge_step=done + 1))
            for new in set(events.path.iterdir()) - earlier:
                events.adopt(new.name)

        def record(step: int, values: Mapping[str, float | None]) -> None:
            numbers = {name: value for name, value in values.items() if value is not None}
            row = {"member": member, "step": step, "format": FORMAT}
            with writing(file), file.open("a", encoding="utf-8", newline="") as stream:
                cells = row | {name: f"{value:.6g}" for name, value in numbers.items()}
                csv.DictWriter(stream, columns, lineterminator="\n").writerow(cells)
            for name, value in numbers.items():
                if writer:
                    writer.add_scalar(name, value, step)

        yield record


def _rows_through(file: Path, columns: int, member: int, step: int) -> Iterator[str]:
    """Yield the complete rows of an earlier log, up to this member's step."""
    for line in file.read_text(encoding="utf-8", errors="replace").splitlines() if file.exists() else ():
        cells = line.split(",")
        complete = len(cells) == columns and cells[0].isdecimal() and cells[1].isdecimal()
        if complete and (int(cells[0]), int(cells[1])) <= (member, step):
            yield line
