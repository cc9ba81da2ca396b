"""Times segdepth in turns with a baseline of stock parts, prints the table and writes it as JSON.

python -m benchmarks.speed --only passes step
"""

import argparse
import statistics
from dataclasses import asdict, replace
from pathlib import Path

import torch

from segdepth.core.devices import choose_device
from segdepth.evaluation.timing import describe_environment
from segdepth.storage.files import write_json

from . import commands, compiled, engines, inference, training
from .measuring import Row, best_product_rate
from .setting import Setting

FORMAT = 1
PARTS = {
    part.__name__: part
    for part in (
        *(inference.passes, inference.members, inference.dropout, inference.bundled, training.step),
        *(commands.scores, commands.evaluate, inference.memory, commands.predict, commands.start),
        *(engines.engines, compiled.compiled),
    )
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="default: runs/bench.json, with the names of --only in it")
    parser.add_argument("--small", action="store_true", help="tiny sizes, only to see that everything runs")
    options = parser.parse_args(arguments)
    out = options.out or Path("runs", "-".join(["bench", *options.only]) + ".json")
    setting = Setting(choose_device(options.device), options.rounds)
    if options.small:
        setting = replace(setting, encoder="mit-b0", size=(64, 96), large=(96, 128), count=2)
    torch.backends.cudnn.allow_tf32 = False  # float32 on both sides

    rate, rows = best_product_rate(setting.device), []
    results = {"format": FORMAT, **asdict(setting), "device": str(setting.device)}
    results |= {"environment": describe_environment(), "product_gigaflops_per_second": rate, "rows": rows}
    print(f"{setting.encoder} on {setting.device}, {torch.get_num_threads()} threads, {rate:.0f} GFLOP/s at best\n")
    print("| work | median | range | target | ours | baseline | of the best rate |\n" + "|---" * 7 + "|")
    out.parent.mkdir(parents=True, exist_ok=True)
    for name in options.only or [name for name in PARTS if name not in ("engines", "compiled")]:
        for row in PARTS[name](setting):
            print(_line(row, rate), flush=True)
            rows.append(asdict(row) | {"median": row.median})
            write_json(out, results)
    print(f"\nWrote {out}")


def _line(row: Row, rate: float) -> str:
    ours, baseline = (values and statistics.median(values) for values in (row.ours, row.baseline))
    cells = [
        row.work,
        f"{row.median:.2f}",
        f"{min(row.figures):.2f} to {max(row.figures):.2f}" if len(row.figures) > 1 else "",
        f"{row.target:.2f}{' MISSED' * (row.median > row.target)}" if row.target else "",
        *(f"{value:.3g} {row.unit}" if value else "" for value in (ours, baseline)),
        f"{row.details['gigaflops'] / ours / rate:.0%}" if row.details.get("gigaflops") else "",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
