"""Train three models in plain PyTorch loops, and score each before and after segdepth calibrates it.

python benchmarks/own_models.py CAMVID NYUV2 FOLDER

Only the datasets' train splits are read, at half size. Of every five runs of consecutive frames, three are trained on,
one is calibrated on and one is scored. FOLDER keeps the weights and the scores, so a second run only prints the table.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import segdepth
from segdepth.core.transforms import Transform
from segdepth.data.check import open_split

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STREET_SIZE, ROOM_SIZE = (96, 128), (98, 126)
BATCH = 8


def read_parts(folder, run):
    """Return the class names, and the examples to train on, to calibrate on and to score."""
    split, parts = open_split(Path(folder), "train"), ([], [], [])
    for index, example in enumerate(split):
        height, width = example.image.shape[:2]
        example = Transform.resize((height, width), (height // 2, width // 2))(example)
        item = {"id": example.id, "image": example.image}
        if example.depth is None:
            item["labels"] = example.labels.where(example.labels >= 0, 255)
        else:
            item["depth"] = example.depth
        parts[(0, 1, 0, 2, 0)[index // run % 5]].append(item)
    return split.domain.classes, *parts


def stack(examples, key, size):
    """Return the normalised images and their truth at `size`, followed by their mirror images."""
    images = torch.stack([each["image"] for each in examples]).permute(0, 3, 1, 2) / 255
    pixels = F.interpolate(images, size, mode="bilinear", antialias=True)
    pixels = (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    truth = F.interpolate(torch.stack([each[key] for each in examples])[:, None].float(), size, mode="nearest-exact")
    return torch.cat([pixels, pixels.flip(-1)]), torch.cat([truth, truth.flip(-1)])[:, 0]


def fit(module, inputs, truth, loss, steps):
    optimizer = torch.optim.AdamW(module.train().parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for _ in range(steps):
        chosen = torch.randint(len(inputs), (BATCH,))
        optimizer.zero_grad()
        loss(module(inputs[chosen]), truth[chosen]).backward()
        optimizer.step()
        schedule.step()


def class_loss(output, labels):
    logits = F.interpolate(getattr(output, "logits", output), labels.shape[1:], mode="bilinear")
    return F.cross_entropy(logits, labels.long(), ignore_index=255)


def depth_loss(log_depth, truth):
    log_depth = F.interpolate(log_depth, truth.shape[1:], mode="bilinear")[:, 0]
    return (log_depth - truth.clamp(min=1e-3).log())[truth > 0].abs().mean()


def block(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.down = nn.ModuleList([block(3, 16, 2), block(16, 32, 2), block(32, 64, 2)])
        self.middle = nn.Sequential(block(64, 96, 2), block(96, 96))
        self.up = nn.ModuleList([block(96 + 64, 64), block(64 + 32, 32), block(32 + 16, 16)])
        self.output = nn.Conv2d(16, classes, 1)

    def forward(self, maps):
        skipped = []
        for layer in self.down:
            skipped.append(maps := layer(maps))
        maps = self.middle(maps)
        for layer in self.up:
            maps = layer(torch.cat([F.interpolate(maps, scale_factor=2), skipped.pop()], 1))
        return self.output(maps)


class DepthNet(nn.Module):
    """A convolutional head on a frozen DINOv2-small. It predicts no variance."""

    def __init__(self):
        super().__init__()
        self.encoder = transformers.Dinov2Backbone.from_pretrained("facebook/dinov2-small", out_indices=[8, 12]).eval()
        self.head = nn.Sequential(nn.Conv2d(768, 64, 1), block(64, 64), block(64, 64), nn.Conv2d(64, 1, 1))

    def encode(self, pixels):
        return torch.cat(self.encoder(pixels).feature_maps, 1)

    def forward(self, pixels):
        return self.head(self.encode(pixels)).exp()


def unet(classes, examples, folder):
    model, file = UNet(len(classes)), folder / "unet.pt"
    if not file.exists():
        fit(model, *stack(examples, "labels", STREET_SIZE), class_loss, steps=600)
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file, weights_only=True))
    return lambda flips: segdepth.wrap(model, classes, flips=flips, size=STREET_SIZE, mean=MEAN, std=STD)


def depth_net(_, examples, folder):
    model, file = DepthNet(), folder / "depth-head.pt"
    if not file.exists():
        pixels, truth = stack(examples, "depth", ROOM_SIZE)
        with torch.no_grad():
            features = torch.cat([model.encode(batch) for batch in pixels.split(BATCH)])
        fit(model.head, features, truth, depth_loss, steps=1000)
        torch.save(model.head.state_dict(), file)
    model.head.load_state_dict(torch.load(file, weights_only=True))
    return lambda flips: segdepth.wrap(model, depth=True, flips=flips, size=ROOM_SIZE, mean=MEAN, std=STD)


def upernet(classes, examples, folder):
    checkpoint = folder / "upernet"
    if not checkpoint.exists():
        widths = {"embedding_size": 16, "hidden_sizes": [24, 32, 64, 96], "depths": [1, 1, 1, 1]}
        backbone = transformers.ResNetConfig(**widths, layer_type="basic", out_indices=[1, 2, 3, 4])
        config = transformers.UperNetConfig(
            backbone_config=backbone, hidden_size=24, use_auxiliary_head=False, id2label=dict(enumerate(classes))
        )
        model = transformers.UperNetForSemanticSegmentation(config)
        fit(model, *stack(examples, "labels", STREET_SIZE), class_loss, steps=600)
        model.save_pretrained(checkpoint)
        size = dict(zip(("height", "width"), STREET_SIZE, strict=True))
        transformers.SegformerImageProcessorPil(size=size).save_pretrained(checkpoint)
    return lambda flips: segdepth.load(checkpoint, device="cpu", flips=flips)


def measure(predictor, calibration, scored):
    """Return the task's scores before and after calibration."""
    task = "depth" if predictor.domain.has_depth else "segmentation"
    predictors = {"before": predictor, "after": segdepth.calibrate(predictor, calibration)}
    return {when: segdepth.evaluate(each, scored, images=False).scores[task] for when, each in predictors.items()}


def table_row(name, before, after):
    """Return the accuracy, then the ECE, coverage, risk, share kept and AUROC, as before → after where both exist."""

    def change(first, second):
        return " → ".join("none" if each is None else f"{each:.3f}" for each in (first, second))

    is_depth, calibrated = "delta1" in after, after["calibrated"]
    right, error = ("delta1", "calibration_error") if is_depth else ("pixel_accuracy", "ece")
    curve = before.get("coverage")  # of Gaussian intervals, if the depth has a variance before calibration
    covered = curve and dict(zip(curve["level"], curve["observed"], strict=True))[calibrated["level"]]
    cells = [
        f"{after['delta1' if is_depth else 'miou']:.3f}",
        change(before.get(error), after[error]),
        change(covered, calibrated["coverage_per_image"]),
        change(1 - before[right], calibrated["risk"]),
        f"{calibrated['kept']:.2f}",
        change(before.get("auroc"), after["auroc"]),
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("camvid", "nyuv2", "folder"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for make, data, run in ((unet, given.camvid, 5), (upernet, given.camvid, 5), (depth_net, given.nyuv2, 10)):
        file = given.folder / f"{make.__name__}.json"
        if not file.exists():
            torch.manual_seed(0)
            classes, training, calibration, scored = read_parts(data, run)
            print(f"{make.__name__}: {len(training)}, {len(calibration)} and {len(scored)} frames", flush=True)
            predictor = make(classes, training, given.folder)
            passes = {"one pass": False, "flips": True}
            scores = {name: measure(predictor(flips), calibration, scored) for name, flips in passes.items()}
            file.write_text(json.dumps(scores))
        for name, scores in json.loads(file.read_text()).items():
            print(table_row(f"{make.__name__}, {name}", **scores), flush=True)


if __name__ == "__main__":
    main()
