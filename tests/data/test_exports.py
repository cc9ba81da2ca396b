"""Exports of labelling tools, read as they lie."""

import base64
import io
import json
import pickle
import re
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import segdepth
from segdepth.core.errors import SegdepthError
from segdepth.data.check import open_split
from segdepth.data.layouts import open_dataset

HEIGHT, WIDTH = 20, 30
CAT, DOG = (2, 3, 12, 9), (8, 6, 25, 18)  # left, top, right and bottom
REAL = ["coco", "labelme", "voc", "cvat-masks", "roboflow-masks"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def photo(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(str(path).encode())).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    Image.fromarray(pixels).save(path, **options)


def corners(box):
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def painted(*regions, rest="background"):
    names = np.full((HEIGHT, WIDTH), rest, object)
    for name, (left, top, right, bottom) in regions:
        names[top:bottom, left:right] = name
    return names


PETS = painted(("cat", CAT), ("dog", DOG))
PET_VALUES = ((PETS == "cat") + 2 * (PETS == "dog")).astype(np.uint8)


def examples(root):
    dataset = open_dataset(root)
    return {example.id: example for name in dataset.splits for example in dataset.split(name)}


def names_in(root, split="train"):
    opened = open_dataset(root).split(split)
    return np.array([*opened.domain.classes, "void"], object)[opened[0].labels.numpy()]


def coco(*files, annotations=None, categories=None):
    categories = categories or [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    ids = {category["name"]: category["id"] for category in categories}
    if annotations is None:
        annotations = [("cat", {"segmentation": [corners(CAT)]}), ("dog", {"segmentation": [corners(DOG)]})]
    return {
        "categories": categories,
        "images": [{"id": id, "file_name": file, "height": HEIGHT, "width": WIDTH} for id, file in enumerate(files)],
        "annotations": [
            {"image_id": id, "category_id": ids[name], **keys} for id in range(len(files)) for name, keys in annotations
        ],
    }


def one_coco(root, toml="", **keys):
    photo(root / "a.jpg")
    write(root / "annotations.json", coco("a.jpg", **keys))
    if toml:
        write(root / "dataset.toml", f'layout = "coco"\n{toml}')
    return root


def labelme(image, shapes=None, **keys):
    if shapes is None:  # LabelMe includes the outline
        boxes = {"cat": CAT, "dog": DOG}
        shapes = [(name, "rectangle", [[x1 - 1, y1 - 1], [x0, y0]]) for name, (x0, y0, x1, y1) in boxes.items()]
    listed = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    return {"shapes": listed, "imagePath": image, "imageHeight": HEIGHT, "imageWidth": WIDTH, **keys}


def yolo_line(index, box):
    return " ".join(map(str, [index, *(np.reshape(corners(box), (4, 2)) / (WIDTH, HEIGHT)).ravel()]))


YOLO = f"{yolo_line(0, CAT)}\r\n{yolo_line(1, DOG)}\r\n"
HEADED = [{"id": 0, "name": "pets", "supercategory": "none"}, {"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
SWAPPED = [{"id": 7, "name": "dog"}, {"id": 90, "name": "cat"}]
COLOURED = np.array([(0, 0, 0), (250, 50, 83), (9, 9, 200)], np.uint8)[PET_VALUES]
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\ndog:9,9,200::\n"
ROBOFLOW_CLASSES = "Pixel Value, Class\n0, background\n1, cat\n2, dog"
# For each export: its splits, and its files. None stands for a photo.
EXPORTS = {
    "COCO of Roboflow": (
        ("train", "valid"),
        {
            "train/a_jpg.rf.01.jpg": None,
            "train/_annotations.coco.json": coco("a_jpg.rf.01.jpg", categories=HEADED),
            "valid/b_jpg.rf.02.jpg": None,
            "valid/_annotations.coco.json": coco("b_jpg.rf.02.jpg", categories=SWAPPED),
        },
    ),
    "COCO of CVAT": (
        ("train", "val"),
        {
            "images/Train/a.png": None,
            "images/Validation/a.png": None,
            "annotations/instances_Train.json": coco("a.png"),
            "annotations/instances_Validation.json": coco("a.png"),
        },
    ),
    "COCO of CVAT without subsets": (
        ("train",),
        {"images/default/day/a.png": None, "annotations/instances_default.json": coco("day/a.png")},
    ),
    "COCO itself": (
        ("train", "val"),
        {
            "train2017/1.jpg": None,
            "val2017/2.jpg": None,
            "annotations/instances_train2017.json": coco("1.jpg"),
            "annotations/instances_val2017.json": coco("2.jpg"),
            "annotations/captions_val2017.json": {"images": [{"file_name": "2.jpg"}], "annotations": []},
        },
    ),
    "COCO of Label Studio": (("train",), {"images/a.jpg": None, "result.json": coco("C:\\media\\upload\\1\\a.jpg")}),
    "COCO in batches": (
        ("train", "test"),
        {"one/a.jpg": None, "one/x.json": coco("a.jpg"), "two/a.jpg": None, "two/x.json": coco("a.jpg")},
    ),
    "LabelMe, renamed": (("train",), {"a.jpg": None, "a.json": labelme("..\\old name.jpg"), "unlabelled.jpg": None}),
    "LabelMe in folders": (
        ("train", "test"),
        {
            "train/images/a.jpg": None,
            "train/labels/a.json": labelme("a.jpg"),
            "test/b.jpg": None,
            "test/b.json": labelme("b.jpg"),
        },
    ),
    "YOLO of Roboflow": (
        ("train", "val"),
        {
            "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['cat', 'dog']",
            "train/images/a.jpg": None,
            "train/labels/a.txt": YOLO,
            "valid/images/b.jpg": None,
            "valid/labels/b.txt": YOLO,
        },
    ),
    "YOLO of CVAT": (
        ("train",),
        {
            "data.yaml": "names:\n  0: cat\n  1: dog\npath: .\ntest: train.txt\ntrain: train.txt",
            "train.txt": "data/images/train/a.jpg\n",
            "images/train/a.jpg": None,
            "labels/train/a.txt": YOLO,
        },
    ),
    "YOLO of Label Studio": (("train",), {"classes.txt": "cat\ndog\n", "images/a.jpg": None, "labels/a.txt": YOLO}),
    "YOLO with a byte order mark": (
        ("train",),
        {"data.yaml": "\ufeffnames: [cat, dog]\ntrain: images", "images/a.jpg": None, "labels/a.txt": YOLO},
    ),
    "masks of CVAT": (
        ("train", "test"),
        {
            "labelmap.txt": LABELMAP,
            "ImageSets/Segmentation/Train.txt": "day 1/a\n",
            "ImageSets/Segmentation/Test.txt": "b.1\n",
            "JPEGImages/day 1/a.PNG": None,
            "JPEGImages/b.1.jpg": None,
            "SegmentationClass/day 1/a.png": COLOURED,
            "SegmentationClass/b.1.png": PET_VALUES,
        },
    ),
    "masks of LabelMe": (
        ("train",),
        {"class_names.txt": "background\ncat\ndog", "JPEGImages/a.jpg": None, "SegmentationClassPNG/a.png": PET_VALUES},
    ),
    "masks of Roboflow": (
        ("train", "valid"),
        {
            "train/_classes.csv": ROBOFLOW_CLASSES,
            "train/a.jpg": None,
            "train/a_mask.png": PET_VALUES,
            "valid/_classes.csv": "Pixel Value, Class\n0, background\n1, dog\n2, cat",
            "valid/b.jpg": None,
            "valid/b_mask.png": np.array([0, 2, 1], np.uint8)[PET_VALUES],
        },
    ),
}


def build(root, files):
    for name, content in files.items():
        if content is None:
            photo(root / name)
        else:
            write(root / name, content)
    return root


@pytest.mark.parametrize("kind", EXPORTS)
def test_every_kind_of_export_gives_the_same_labels(kind, tmp_path):
    splits, files = EXPORTS[kind]
    root = build(tmp_path / "Mes données [test] {id}", files)
    dataset = open_dataset(root)
    assert (dataset.splits, dataset.domain.classes) == (splits, ("background", "cat", "dog"))
    for name in splits:
        (example,) = pickle.loads(pickle.dumps(open_split(root, name)))
        assert np.array_equal(example.labels, PET_VALUES)


@pytest.mark.parametrize("kind", EXPORTS)
def test_a_missing_image_is_named(kind, tmp_path, cli):
    files = EXPORTS[kind][1]
    root = build(tmp_path / "export", files)
    (root / next(name for name, content in files.items() if content is None)).unlink()
    done = cli("data", "check", root, "--out", tmp_path / "check")
    assert done.code == 1
    assert "is missing" in done.err
    assert "missing_images" in done.err


@pytest.mark.parametrize("name", REAL)
def test_real_exports_pass_the_check_and_train(name, real_data, cli, quick, tmp_path):
    data = real_data / "exports" / name
    checked = cli("data", "check", data, "--out", tmp_path / "check")
    assert checked.code == 0, checked.err
    changes = [word for change in [*quick, "epochs=1", "layers=[]", "members=1"] for word in ("--set", change)]
    trained = cli("train", "own-data", "--data", data, "--out", tmp_path / "model", *changes)
    assert trained.code == 0, trained.err
    assert segdepth.load(tmp_path / "model").domain.classes == open_dataset(data).domain.classes


def test_real_coco_agrees_with_pycocotools(real_data):
    reference, read = COCO(real_data / "exports/coco/annotations.json"), examples(real_data / "exports/coco")
    assert len(read) == len(reference.imgs) == 3
    for id, image in reference.imgs.items():
        expected = np.zeros((image["height"], image["width"]))
        for annotation in reference.imgToAnns[id]:
            expected[reference.annToMask(annotation) == 1] = annotation["category_id"]
        assert np.array_equal(read[image["file_name"][11:-4]].labels, expected)


def test_real_labelme_agrees_with_its_own_voc_export(real_data):
    roots = [real_data / "exports" / name for name in ("labelme", "voc")]
    drawn, exported = map(examples, roots)
    ours, theirs = (np.array([*(n.strip("_") for n in open_dataset(root).domain.classes), "void"]) for root in roots)
    assert drawn.keys() == exported.keys()
    for id in drawn:
        assert (ours[drawn[id].labels] != theirs[exported[id].labels]).mean() < 0.002
    assert "void" in ours[drawn["2011_000003"].labels]


@given(st.integers(0, 10**6), st.booleans())
def test_run_lengths_give_their_mask(tmp_path_factory, seed, compressed):
    mask = np.random.default_rng(seed).random((HEIGHT, WIDTH)) < 0.7
    counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    if not compressed:
        changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
        counts = np.diff([0, *changes, mask.size]).tolist()
    crowd = {"segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}, "iscrowd": 1}
    root = one_coco(tmp_path_factory.mktemp("runs"), annotations=[("dog", crowd)])
    assert np.array_equal(names_in(root), np.where(mask, "dog", "background"))


BOX_LAST = [("cat", {"segmentation": [corners(CAT)]}), ("dog", {"segmentation": [], "bbox": [8, 6, 17, 12]})]


@pytest.mark.parametrize(
    ("toml", "annotations", "expected"),
    [
        ('overlaps = "smallest"', None, painted(("dog", DOG), ("cat", CAT))),
        ('unannotated = "void"', None, painted(("cat", CAT), ("dog", DOG), rest="void")),
        ('unannotated = "floor"', None, painted(("cat", CAT), ("dog", DOG), rest="floor")),
        ('mapping = { cat = "pet", dog = "void" }', None, painted(("pet", CAT), ("void", DOG))),
        ('classes = ["dog", "bird", "cat", "background"]', None, PETS),
        ("", BOX_LAST, painted(("void", DOG), ("cat", CAT))),
        ('boxes = "fill"', BOX_LAST, PETS),
    ],
)
def test_the_rules_for_shapes(toml, annotations, expected, tmp_path):
    assert np.array_equal(names_in(one_coco(tmp_path, toml, annotations=annotations)), expected)


def test_an_unused_category_stays_a_class(tmp_path):
    categories = [{"id": 0, "name": "bird"}, *HEADED[1:]]
    assert open_dataset(one_coco(tmp_path, categories=categories)).domain.classes == (
        "background",
        "bird",
        "cat",
        "dog",
    )


def test_an_image_without_shapes_is_background_unless_skipped(tmp_path, caplog):
    content = coco("a.jpg", "b.jpg")
    content["annotations"] = content["annotations"][:2]
    build(tmp_path, {"a.jpg": None, "b.jpg": None, "annotations.json": content})
    assert not examples(tmp_path)["b"].labels.any()
    assert "empty_images" in caplog.text
    write(tmp_path / "dataset.toml", 'layout = "coco"\nempty_images = "skip"')
    assert list(examples(tmp_path)) == ["a"]


def test_a_shape_across_the_border_is_cut_with_a_warning(tmp_path, caplog):
    root = one_coco(tmp_path, annotations=[("cat", {"segmentation": [corners((20, -9, 45, 5))]})])
    assert np.array_equal(names_in(root), painted(("cat", (20, 0, 30, 5))))
    assert "reach outside their image" in caplog.text


@pytest.mark.parametrize("box", [(40, 0, 50, 10), (0, 0, 1e12, 10)])
def test_a_shape_outside_the_image_is_refused_unless_accepted(box, tmp_path):
    annotations = [("cat", {"segmentation": [corners(CAT)]}), ("dog", {"segmentation": [corners(box)]})]
    with pytest.raises(SegdepthError, match=r"a\.jpg.*'dog'.*outside the image of 30×20.*shapes_outside"):
        open_split(one_coco(tmp_path, annotations=annotations), "train")
    root = one_coco(tmp_path, 'accept = ["shapes_outside"]', annotations=annotations)
    assert np.array_equal(names_in(root), painted(("cat", CAT)))


def with_annotation(**keys):
    return {"a.jpg": None, "annotations.json": coco("a.jpg", annotations=[("cat", keys)])}


def with_runs(counts, size=(HEIGHT, WIDTH)):
    return with_annotation(segmentation={"size": size, "counts": counts})


def with_yolo(text):
    return EXPORTS["YOLO of Label Studio"][1] | {"labels/a.txt": text}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"export.json": json.dumps(coco("a.jpg"))[:150]}, r"export\.json is not valid JSON"),
        ({"annotations.json": ""}, r"annotations\.json is not valid JSON"),
        ({"a.jpg": None, "a.json": labelme("a.jpg"), "b.jpg": None, "b.json": "{"}, r"b\.json is not valid JSON"),
        ({"annotations.json": {"images": []}}, "not valid COCO: 'categories' is missing"),
        (with_annotation(category_id=9), "Annotation 1 of .* category_id is 9"),
        (with_annotation(segmentation=[[1, 2, 3, 4, 5, 6, 7]]), "pairs of finite numbers"),
        (with_annotation(bbox=[1, 1, 5, 5]), 'only boxes.*boxes = "fill"'),
        (with_runs([5, 5]), "do not add up"),
        (with_runs("55"), "do not add up"),
        (with_runs("5o"), "do not add up"),
        (with_runs([0, 600], (WIDTH, HEIGHT)), "a mask has 20×30 pixels, and its image 30×20"),
        ({"a.jpg": None, "annotations.json": coco("a.jpg", "a.jpg")}, "annotated twice"),
        ({"a.jpg": np.zeros((8, 8), np.uint8), "annotations.json": coco("a.jpg")}, "30×20 pixels, but its image"),
        ({"a.jpg": None, "a.json": labelme("a.jpg", [("cat", "star", [[1, 1]])])}, "shape_type 'star'"),
        (with_yolo(yolo_line(2, CAT)), r"Line 1 of .*a\.txt.*its class is 2"),
        (with_yolo("0 100 100 200 100 200 200"), "outside the image"),
        ({"data.yaml": "train: images/train\nnames: [cat]", "labels/train/a.txt": YOLO}, "images/train, is missing"),
        ({"data.yaml": "names: [cat"}, r"data\.yaml is not valid"),
        ({"JPEGImages/a.jpg": None, "SegmentationClass/a.png": PET_VALUES + 20}, r"21, 22.*class_names\.txt"),
        (EXPORTS["masks of CVAT"][1] | {"labelmap.txt": LABELMAP + "rat:9,9,200::"}, "'dog' and 'rat' one colour"),
        (EXPORTS["masks of Roboflow"][1] | {"train/a_mask.png": PET_VALUES + 1}, r"value 3.*_classes\.csv"),
    ],
)
def test_a_broken_export_gets_a_clear_message(files, message, tmp_path):
    with pytest.raises(SegdepthError, match=message):
        open_split(build(tmp_path, files), "train")


def encoded(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def test_labelme_has_further_shapes_and_may_hold_its_image(tmp_path):
    shapes = [("ball", "circle", [[6, 6], [6, 10]]), ("cat", "mask", [[20, 2], [22, 3]])]
    content = labelme("gone.jpg", [*shapes, ("__ignore__", "line", [[0, 19], [29, 19]])], imageData=encoded(COLOURED))
    content["shapes"][1]["mask"] = encoded(np.array([[1, 0, 1], [0, 1, 0]], np.uint8))
    write(tmp_path / "a.json", content)
    names = names_in(tmp_path)
    distance = np.hypot(*(np.indices(names.shape) - 6))
    assert (names[distance <= 4] == "ball").all()
    assert not (names[distance > 5] == "ball").any()
    assert np.argwhere(names == "cat").tolist() == [[2, 20], [2, 22], [3, 21]]
    assert (names[15:] == "void").all()
    assert np.array_equal(examples(tmp_path)["a"].image, COLOURED)


def test_yolo_polygons_refer_to_the_upright_image(tmp_path):
    build(tmp_path, with_yolo("1 0 0 1 0 1 0.5 0 0.5"))
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(tmp_path / "images/a.jpg", exif=exif)
    assert (names_in(tmp_path) == "dog").sum(1).tolist() == [HEIGHT] * 15 + [0] * 15


@pytest.mark.parametrize("keys", ["path: {}\ntrain: images", "path: ../pets\ntrain: images", "train: {}/images"])
def test_a_yolo_file_may_lie_away_from_its_images(keys, tmp_path):
    root = build(tmp_path / "pets", {"images/a.jpg": None, "labels/a.txt": YOLO})
    write(tmp_path / "configs/pets.yaml", f"names: [cat, dog]\n{keys.format(root)}")
    assert np.array_equal(names_in(tmp_path / "configs/pets.yaml"), PETS)


@pytest.mark.parametrize("background", ["_background_", "Background"])
def test_a_labelmap_may_spell_the_background_otherwise(background, tmp_path):
    build(tmp_path, {"JPEGImages/a.jpg": None, "SegmentationClass/a.png": PET_VALUES})
    write(tmp_path / "labelmap.txt", f"{background}\ncat\ndog")
    assert np.array_equal(names_in(tmp_path), painted(("cat", CAT), ("dog", DOG), rest=background))


def test_voc_itself_has_its_classes_its_void_and_images_without_masks(tmp_path):
    files = {"JPEGImages/2007_000032.jpg": None, "JPEGImages/2007_000033.jpg": None}
    mask = np.array([0, 8, 255], np.uint8)[PET_VALUES]
    build(tmp_path, files | {"SegmentationClass/2007_000032.png": mask})
    assert np.array_equal(names_in(tmp_path), painted(("cat", CAT), ("void", DOG)))


def test_shares_replace_the_splits_of_an_export(tmp_path):
    build(tmp_path, EXPORTS["COCO itself"][1] | {"dataset.toml": 'layout = "coco"\nsplits = { test = 1 }'})
    assert open_dataset(tmp_path).split("test").ids == ("train2017/1", "val2017/2")


def test_one_annotation_file_can_be_named(tmp_path):
    build(tmp_path, EXPORTS["COCO itself"][1])
    assert list(examples(tmp_path / "annotations/instances_val2017.json")) == ["2"]


@given(st.sampled_from(sorted(EXPORTS)), st.randoms())
def test_a_damaged_annotation_is_read_or_refused_with_a_message(tmp_path_factory, kind, random):
    root = build(tmp_path_factory.mktemp("damaged"), EXPORTS[kind][1])
    file = random.choice(
        [file for file in sorted(root.rglob("*")) if file.suffix in (".json", ".txt", ".yaml", ".csv")]
    )
    tokens = re.split(r'("[^"]*"|[\w.]+)', file.read_text())
    tokens[random.randrange(1, len(tokens), 2)] = random.choice(["null", "[]", "{}", '""', "-1", "1e999", "NaN", '"x"'])
    file.write_text("".join(tokens))
    with suppress(SegdepthError):
        for example in examples(root).values():
            assert example.labels.shape == (HEIGHT, WIDTH)


def test_copies_of_a_frame_stay_in_one_split(tmp_path):
    names = [f"{frame}_jpg.rf.{copy}.jpg" for frame in range(4) for copy in "abc"]
    dataset = open_dataset(build(tmp_path, dict.fromkeys(names) | {"annotations.json": coco(*names)}))
    assert dataset.split("train").groups == tuple("000111222")
    assert dataset.split("test").groups == tuple("333")


def test_a_copy_of_a_held_out_frame_leaves_train(tmp_path, caplog):
    names = ["a_jpg.rf.01.jpg", "b_jpg.rf.03.jpg"]
    files = {f"train/{name}": None for name in names} | {"train/_annotations.coco.json": coco(*names)}
    build(tmp_path, EXPORTS["COCO of Roboflow"][1] | files)
    assert open_dataset(tmp_path).split("train").ids == ("a_jpg.rf.01",)
    assert "copies of frames in another split" in caplog.text


def test_an_export_is_joined_with_depth_and_a_camera(tmp_path):
    build(tmp_path / "export", EXPORTS["COCO of Roboflow"][1])
    for name, millimetres in {"a": 1500, "b": 2500}.items():
        write(tmp_path / f"depth/{name}.png", np.full((HEIGHT, WIDTH), millimetres, np.uint16))
    keys = 'root = "export"\ndepth = "depth/{id}.png"\ndepth_unit = 0.001\n'
    keys += "camera = { fx = 40, width = 30, height = 20 }"
    write(tmp_path / "dataset.toml", f'layout = "coco"\n{keys}')
    (example,) = open_split(tmp_path, "val")
    assert (example.depth == 2.5).all()
    assert example.camera.fx == 40
    assert np.array_equal(example.labels, PET_VALUES)


@pytest.mark.parametrize(
    ("kind", "file", "content"),
    [
        ("COCO of Label Studio", "result.json", coco("a.jpg", annotations=BOX_LAST)),
        ("LabelMe, renamed", "a.json", labelme("a.jpg", [("cat", "point", [[5, 5]])])),
        ("YOLO of Label Studio", "labels/a.txt", yolo_line(0, CAT)),
        ("masks of CVAT", "labelmap.txt", "background:0,0,0::\ncat:9,9,200::\ndog:250,50,83::"),
    ],
)
def test_the_identity_follows_the_annotations_and_not_the_folder(kind, file, content, tmp_path):
    root = build(tmp_path / "first", EXPORTS[kind][1])
    copy = shutil.copytree(root, tmp_path / "copy")
    before = open_dataset(root).split("train").truth_hashes()
    assert open_dataset(copy).split("train").truth_hashes() == before
    write(copy / file, content)
    assert open_dataset(copy).split("train").truth_hashes() != before
