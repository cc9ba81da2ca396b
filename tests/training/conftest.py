from itertools import count

import pytest

from segdepth.training.checkpoint import State


@pytest.fixture
def interrupt_after(monkeypatch):
    """Return an `on_step` that presses Ctrl-C after some steps. Checkpoints fall due by the step, not by the clock."""
    monkeypatch.setattr(State, "is_due", lambda state: state.step in (2, 3))

    def interrupt_after(steps):
        calls = count(1)

        def on_step():
            if next(calls) == steps:
                raise KeyboardInterrupt

        return on_step

    return interrupt_after
