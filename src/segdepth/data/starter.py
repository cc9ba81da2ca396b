"""A first dataset.toml for a folder, guessed from the names in it."""

import json
import re
from itertools import islice
from pathlib import Path, PurePosixPath

from segdepth.data.decoding import IMAGE_ENDINGS
from segdepth.data.listing import subfolders, walk
from segdepth.data.truth import MAP_ENDINGS

# In this order, so that "depth_images" and "label_images" are not taken for the images.
_ROLES = {"depth": "depth", "labels": "label|mask|seg|annot|^gt|^ann", "images": "image|img|rgb|jpeg|photo|colou?r"}
_SPLIT = re.compile(r"(?<![^/])(train|training|val|valid|validation|test|testing)(?![^/])", re.IGNORECASE)
_MAX_FOLDERS = 300
# Keys that confirm a doubtful reading are only comments, since nobody has looked at the masks yet.
_TEMPLATE = """\
images = {images}
labels = {labels}  # remove this line and the next if there are no labels
classes = ["first class", "second class"]
# first_label = 1  # the stored value of the first class, if it is not 0
# void = [0]  # the stored values of unlabelled pixels, if they are not 255
# mapping = {{ 0 = "first class", 255 = "second class" }}  # for black and white masks
depth = {depth}  # remove this line and the next if there is no depth
depth_unit = {unit}  # metres per stored unit"""


def starter_toml(root: Path) -> str:
    """Return the text of a valid dataset.toml, whose patterns fit `root` if its folders have usual names."""
    examples = _examples(root)
    image_id = examples["images"][1].stem if "images" in examples else ""
    parent = "{split}/" if not examples or any(_SPLIT.search(folder) for folder, _ in examples.values()) else ""
    patterns = {role: f"{role}/{parent}{{id}}.png" for role in _ROLES}
    for role, (folder, file) in examples.items():
        suffix = file.stem.removeprefix(image_id) if image_id and file.stem.startswith(image_id) else ""
        patterns[role] = f"{_SPLIT.sub('{split}', folder)}/{{id}}{suffix}{file.suffix.lower()}"
    unit = 1.0 if patterns["depth"].endswith((".npy", ".npz", ".pfm")) else 0.001
    return _TEMPLATE.format(
        unit=unit, **{role: json.dumps(text, ensure_ascii=False) for role, text in patterns.items()}
    )


def _examples(root: Path) -> dict[str, tuple[str, PurePosixPath]]:
    """Return each role's folder (down to the split, if that comes below) and first file, where one is found."""
    examples: dict[str, tuple[str, PurePosixPath]] = {}
    queue = subfolders(root)
    for folder in islice(queue, _MAX_FOLDERS):
        role = next((role for role, words in _ROLES.items() if re.search(words, folder.name, re.IGNORECASE)), None)
        if role is None:
            queue += subfolders(folder)
            continue
        name = next((name for name in walk(folder) if name.lower().endswith(IMAGE_ENDINGS + MAP_ENDINGS)), None)
        if name is not None:
            split = _SPLIT.match(name)
            relative = folder.relative_to(root).as_posix() + (f"/{split[0]}" if split else "")
            examples.setdefault(role, (relative, PurePosixPath(name)))
    return examples
