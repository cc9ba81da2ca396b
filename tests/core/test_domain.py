import pytest

from segdepth import SegdepthError
from segdepth.core.domain import Domain, check_classes

MODEL = Domain("", ("road", "traffic light"))


def check(*classes, **options):
    check_classes(MODEL, "net", Domain("town", classes), "Do this", **options)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (("road",), r"net predicts 2 classes, and town has 1\. Do this\."),
        (("Traffic_Light", "Road"), "the same classes in another order"),
    ],
)
def test_classes_that_cannot_be_the_models_are_refused(classes, message):
    with pytest.raises(SegdepthError, match=message):
        check(*classes)


def test_other_names_are_warned_of_or_refused_and_other_spellings_are_not(caplog):
    check("Road", "traffic_light", same_names=True)
    assert not caplog.text
    check("road", "signal")
    assert "Class 1 is 'traffic light' in net and 'signal' in town" in caplog.text
    with pytest.raises(SegdepthError, match=r"'signal' in town\. Do this\."):
        check("road", "signal", same_names=True)
