"""What the recorder knows of each optimizer of a rank."""

import weakref
from dataclasses import dataclass
from typing import Any

from tracediff._record.numbers.fingerprints import Fingerprints
from tracediff._record.session import Session


@dataclass
class Known:
    reference: "weakref.ref[Any]"
    fingerprints: Fingerprints
    replicated_elements: int = 0


class Optimizers:
    def __init__(self) -> None:
        #: A dict of the optimizers themselves would call their `__hash__`.
        self._by_address: dict[int, Known] = {}
        self._count = 0
        #: The outermost one that began a step last.
        self.stepping: Known | None = None

    def known(self, optimizer: object) -> Known:
        known = self._by_address.get(id(optimizer))
        if known is None or known.reference() is not optimizer:
            known = self._by_address[id(optimizer)] = Known(weakref.ref(optimizer), Fingerprints(self._count))
            self._count += 1
        return known

    def forget(self, optimizer: object) -> Known | None:
        return self._by_address.pop(id(optimizer), None)

    def check_buffers(self, session: Session) -> None:
        """Before DDP overwrites them with those of its first rank."""
        if self.stepping is not None and self.stepping.fingerprints.has_unseen_buffers:
            self.stepping.fingerprints.before_broadcast(session)

    def check_all_at_end(self, session: Session) -> None:
        for known in list(self._by_address.values()):
            if (optimizer := known.reference()) is not None:
                known.fingerprints.at_end(session, optimizer)
