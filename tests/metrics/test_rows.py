import pickle

import numpy as np

from segdepth.metrics.rows import PackedRows


def row(seed, **more):
    random = np.random.default_rng(seed)
    counts = random.integers(2**31, size=(2, 3), dtype=np.int32).T
    return {"pixels": np.array(seed, np.int32), "sum": np.array(random.random()), "counts": counts, **more}


def test_rows_come_back_as_they_went_in():
    rows = {"b": row(1), "a": row(2, cuts=np.array([np.nan, np.inf], np.float32)), "c": row(3, none=np.zeros(0))}
    packed = PackedRows()
    packed.update(rows)
    for kept in (packed, packed.copy(), pickle.loads(pickle.dumps(packed))):
        assert list(kept) == ["b", "a", "c"]
        for image, expected in rows.items():
            assert list(kept[image]) == list(expected)
            for name, values in expected.items():
                np.testing.assert_array_equal(kept[image][name], values, strict=True)


def test_neither_a_copy_nor_a_row_that_was_read_changes_what_is_kept():
    packed = PackedRows()
    packed["a"] = row(1)
    read, other = packed["a"], packed.copy()
    read["pixels"][...] = 7
    other["b"] = packed["c"] = row(2)
    del other["a"]
    assert (list(packed), list(other), packed["a"]["pixels"]) == (["a", "c"], ["b"], 1)
