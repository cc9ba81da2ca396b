"""When threads have to wait for each other to predict."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import RLock

from segdepth.models.network import Network

_TURN = RLock()  # one for all, as torch's random state is


@contextmanager
def inference_lock(networks: Iterable[Network]) -> Iterator[None]:
    """One thread at a time, if predicting has to switch the networks' modes or to seed torch."""
    with _TURN:  # also while asking, since another thread's turn makes a network look as if it were in evaluation mode
        if any(one.architecture.mc_dropout or any(module.training for module in one.modules()) for one in networks):
            yield
            return
    yield
