"""The share of frames that a calibrated model calls unfamiliar: clear, in simulated fog, and generated streets.

python benchmarks/unfamiliar.py MODEL DATASET [--split NAME] [--every N] [--streets N]

Only the encoder runs. A frozen one's maps go through the feature cache, so a second run is quick.
"""

import argparse
from pathlib import Path

import segdepth
from segdepth.core.batch import Batch
from segdepth.data.layouts import open_dataset
from segdepth.data.shifts import make_shift
from segdepth.data.streets import street_example
from segdepth.inference.cache import FeatureCache

LIGHT_FOG, DENSE_FOG = (0.125, 0.25, 0.5), 1.5


def conditions(split, every, streets):
    """Yield each condition's name, its number of examples, and the examples."""
    yield "clear", len(split), split
    for grade in (*LIGHT_FOG, DENSE_FOG):
        frames = split[:: every if grade in LIGHT_FOG else 1]
        yield f"fog:{grade}", len(frames), map(make_shift(f"fog:{grade}", split, seed=0), frames)
    size = tuple(split[0].image.shape[:2])
    yield "generated streets", streets, (street_example(seed, size) for seed in range(streets))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", help="default: the dataset's own for scoring")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every N-th frame in the lighter fogs")
    parser.add_argument("--streets", type=int, default=100, metavar="N", help="how many, at the size of the frames")
    parser.add_argument("--no-cache", action="store_true", help="keep no features on disk")
    options = parser.parse_args()
    if min(options.every, options.streets) < 1:
        parser.error("--every and --streets start at 1")

    engine, split = segdepth.load(options.model).engine, open_dataset(options.dataset).split(options.split)
    alarm = engine.calibration and engine.calibration.familiarity
    if not alarm:
        parser.error(f"{options.model} has no alarm for unfamiliar images: run `segdepth calibrate`")
    reference = engine.models[0].detector.to(engine.device)
    print(f"{options.model} on {split.name}: false alarms {alarm.false_alarms:g}, threshold {alarm.threshold:.3f}")
    for name, count, examples in conditions(split, options.every, options.streets):
        cache = None if options.no_cache else FeatureCache(count)
        features = (engine.pooled_features(Batch(example.image[None]), cache) for example in examples)
        scores = sorted(float(reference.unfamiliarity(each)) for each in features)
        flagged = sum(score > alarm.threshold for score in scores)
        median = scores[count // 2]
        print(f"{name}: {flagged} of {count} flagged ({flagged / count:.1%}), median score {median:.3f}", flush=True)


if __name__ == "__main__":
    main()
