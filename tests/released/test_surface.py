from released.surface import listed, surface


def test_released_names_still_work():
    assert sorted(listed() - surface()) == [], "Bring these back, or give the upgrade step in CHANGELOG.md."
