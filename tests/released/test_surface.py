from released.surface import listed, surface


def test_what_is_public_is_what_is_listed():
    now = surface()
    assert sorted(listed() - now) == [], "Users rely on these. Bring them back."
    assert sorted(now - listed()) == [], "If these are to stay for good, run: python -m tests.released.surface"
