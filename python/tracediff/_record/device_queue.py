"""Asks a rank's GPU how far it has got, without waiting for it. Asking would spoil a graph that is being captured."""

from collections import deque
from typing import Any, NamedTuple

import torch

from tracediff._record import errors

#: More launches than a GPU's queue holds.
_MOST_REPLAYS = 2048


class _Replay(NamedTuple):
    #: Follows the replay on its stream.
    event: Any
    #: The `seq` of its last collective on each group.
    latest: dict[int, int]
    #: The group and the `seq` of its last call, if that is a collective.
    last: tuple[int, int] | None


class Replays(NamedTuple):
    """Collectives, each as its group and its `seq`."""

    finished: list[tuple[int, int]]
    unfinished: list[tuple[int, int]]


class DeviceQueue:
    def __init__(self) -> None:
        self._device: Any = None
        self._module: Any = None
        self._replays: deque[_Replay] = deque()
        self._finished: dict[int, int] = {}

    def use(self, device: Any) -> None:
        """The job has a tensor on `device`."""
        self._device, self._module = device, getattr(torch, device.type, None)

    def select(self) -> None:
        """Makes the rank's GPU the calling thread's. Asking about a call would otherwise take memory on GPU 0."""
        with errors.ignoring(RuntimeError, AttributeError):
            self._module.set_device(self._device)

    def after_replay(self, latest: dict[int, int], last: tuple[int, int] | None) -> None:
        """The Flight Recorder has no entries for a graph's calls, so an event shows when they have finished."""
        with errors.ignoring(RuntimeError, AttributeError):
            while self._replays and self._replays[0].event.query():
                self._finished |= self._replays.popleft().latest
            if len(self._replays) < _MOST_REPLAYS:
                self._replays.append(_Replay(self._module.current_stream().record_event(), latest, last))

    def replays(self) -> Replays | None:
        replays, unfinished = list(self._replays), []
        finished = dict(self._finished)
        with errors.ignoring(RuntimeError):
            for replay in replays:
                if replay.event.query():
                    finished |= replay.latest
                elif replay.last is not None:
                    unfinished.append(replay.last)
            return Replays(list(finished.items()), unfinished) if replays else None
        return None

    def has_unfinished_work(self) -> bool:
        with errors.ignoring(RuntimeError, AttributeError):
            latest_replay = [replay.event for replay in list(self._replays)[-1:]]
            return not all(each.query() for each in (self._module.default_stream(self._device), *latest_replay))
        return False
