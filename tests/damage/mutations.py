"""Seeded damage to files: to their bytes, and to the structure that they hold.

Each function yields (what was done, the file's new bytes). SEGDEPTH_TRIALS multiplies how many are tried.
"""

import io
import json
import math
import os
from itertools import product
from random import Random

import numpy as np
import torch

TRIALS = float(os.environ.get("SEGDEPTH_TRIALS", 1))
PIECES = [b"", b"0", b"-1", b"9" * 30, b"nan", b"1e999", b"\0", b"\xff\xfe", b"\xff\xff\xff\x7f", b"{id}", b"{split}"]
PIECES += [b"*", b"\\", b"/", b"\n"]


class Raw(str):
    """Text that goes into a file as it is."""


GONE, EXTRA = Raw("(no such key)"), Raw("(a key more)")
NUMBERS = [0, 1, 2, -1, 0.5, 1e-320, 1e308, 30_000, 10**9, 10**30, 10**400, Raw("9" * 5000), math.nan, math.inf]
TEXTS = ["", "x", "1", "\0", "\n", "x" * 5000, "..", "../outside", "/", "~no one/{id}", "x" * 5000 + "/{id}"]
TEXTS += [Raw('"\\ud800"'), Raw("1979-05-27")]
NESTED = [[], [[]], [""], [0, 0], [10**9] * 2, [10**9] * 4, {}, {"": ""}, {"a": 1}, {"1": []}, {"test": "x" * 5000}]
NESTED += [Raw("[" * depth + "]" * depth) for depth in (300, 900, 100_000)]
VALUES = [GONE, EXTRA, None, True, False, *NUMBERS, *TEXTS, *NESTED]


def of_bytes(content, count):
    random = Random(len(content))
    for _ in range(math.ceil(count * TRIALS)):
        # Headers are where readers go wrong, so most changes land near the start or, for zip files, the end.
        near = random.randrange(min(len(content), 160))
        start = random.choice([near, near, len(content) - 1 - near, random.randrange(len(content))])
        middle = random.choice([random.choice(PIECES), random.randbytes(1)])
        cut = random.choice([0, 1, 1, len(middle), len(middle), 4, len(content)])
        yield f"{cut} bytes at {start} became {middle}", content[:start] + middle + content[start + cut :]


def of_structure(content, encode, count, values=VALUES):
    """Puts each of `values` in each place of nested tables and lists."""
    changes = list(product(_places(content), values))
    for place, value in Random(len(changes)).sample(changes, min(len(changes), math.ceil(count * TRIALS))):
        try:
            yield f"{place} became {value!r:.40}", encode(_changed(content, place, value))
        except NotImplementedError:
            continue


def of_json(content, count):
    yield from of_bytes(content, count / 4)
    yield from of_structure(json.loads(content), as_json, count)


def of_arrays(content, count):
    """For an .npz file."""
    yield from of_bytes(content, count / 2)
    with np.load(io.BytesIO(content)) as stored:
        yield from of_structure(dict(stored), _as_npz, count, [GONE, *ARRAY_CHANGES, *ODD_ARRAYS])


def as_json(value):
    if isinstance(value, dict):
        return b"{%s}" % b", ".join(as_json(key) + b": " + as_json(each) for key, each in value.items())
    if isinstance(value, list):
        return b"[%s]" % b", ".join(map(as_json, value))
    return (value if isinstance(value, Raw) else json.dumps(value)).encode()


def as_toml(table):
    return b"\n".join(_toml_pairs(table))


def _toml_pairs(table):
    return [as_json(key) + b" = " + _toml_value(value) for key, value in table.items() if value is not None]


def _toml_value(value):
    if isinstance(value, dict):
        return b"{%s}" % b", ".join(_toml_pairs(value))
    if isinstance(value, list):
        return b"[%s]" % b", ".join(map(_toml_value, value))
    return repr(value).encode() if isinstance(value, float) else as_json(value)


def _as_npz(arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def _places(content, above=()):
    # The entries of a long list or table are all alike.
    keys = list(content) if isinstance(content, dict) else range(len(content))[:2] if isinstance(content, list) else ()
    for key in keys:
        yield (*above, key)
        yield from _places(content[key], (*above, key))


def _changed(content, place, value):
    key, copy = place[0], content.copy()
    if place[1:]:
        copy[key] = _changed(content[key], place[1:], value)
    elif value is GONE:
        del copy[key]
    elif value is EXTRA:
        copy = copy | {"extra": content[key]} if isinstance(copy, dict) else [*copy, content[key]]
    else:
        copy[key] = value(content[key]) if isinstance(value, Change) else value
    return copy


class Change:
    """A new value that is made from the old one."""

    def __init__(self, name, change):
        self.name, self.change = name, change

    def __repr__(self):
        return self.name

    def __call__(self, old):
        try:
            with np.errstate(all="ignore"):
                return self.change(old)
        except Exception as error:
            raise NotImplementedError from error  # it does not apply to such a value


_RESHAPINGS = [
    Change("with an axis more", lambda old: old[None]),
    Change("with an axis less", lambda old: old[0]),
    Change("shorter", lambda old: old[1:]),
    Change("narrower", lambda old: old[..., :1]),
    Change("empty", lambda old: old[:0]),
    *(Change(f"times {factor}", lambda old, by=factor: old * by) for factor in (0, -1, 1e38, math.nan, math.inf)),
]
_NUMPY_TYPES = ["?", "i1", "u2", "u8", "f2", ">f4", "f8", "g", "c8", "U3", "S3", "M8[s]", "O", "f4,f4"]
ARRAY_CHANGES = [*_RESHAPINGS, Change("transposed", np.transpose), Change("by columns", np.asfortranarray)]
ARRAY_CHANGES += [Change(f"as {kind}", lambda old, kind=kind: old.real.astype(kind)) for kind in _NUMPY_TYPES]
ODD_ARRAYS = [np.array(2), np.array("x"), np.zeros((0, 10**9)), np.zeros((1,) * 32)]
_TORCH_TYPES = [torch.bool, torch.int8, torch.uint16, torch.float8_e4m3fn, torch.bfloat16, torch.double, torch.cfloat]
TENSOR_CHANGES = _RESHAPINGS + [Change(f"as {kind}", lambda old, kind=kind: old.to(kind)) for kind in _TORCH_TYPES]
# Only a pickled checkpoint can hold these.
ODD_TENSORS = [
    Change("sparse", lambda old: old.to_sparse()),
    Change("without data", lambda old: old.to("meta")),
    Change("repeated without end", lambda old: old.expand(10**10, *old.shape)),
]
