"""Calling `set_epoch` on the user's objects, which other sources may also set to their own epochs."""

import weakref
from typing import Any

from .integrations import webdataset as webdataset_pipelines


def accepts_epoch(part: Any) -> bool:
    """Return True if `announce_epoch` can set this object's epoch."""
    return callable(getattr(part, "set_epoch", None)) or webdataset_pipelines.counts_epochs(part)


def announce_epoch(parts: list[Any], epoch: int) -> None:
    """Set the epoch on every object of a `wrapper_chain` that takes one."""
    # Innermost first, so that a wrapper which passes on an epoch of its own has the last word.
    for part in reversed(parts):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
        elif webdataset_pipelines.counts_epochs(part):
            webdataset_pipelines.set_epoch(part, epoch)


class EpochAnnouncer:
    """Calls `set_epoch` on the objects of a `wrapper_chain`, but only when the epoch changes, since it may be costly.

    Other sources may read the same dataset in this process: an evaluation, or another part of a mixture. So announcers
    notify each other of the objects whose epoch they have set.
    """

    def __init__(self, parts: list[Any]) -> None:
        self._listeners = [part for part in parts if accepts_epoch(part)]
        self._epoch: int | None = None
        # The ids of the listeners that another announcer has since set to another epoch.
        self._displaced: set[int] = set()

    @property
    def has_listeners(self) -> bool:
        """Whether any of the objects takes an epoch."""
        return bool(self._listeners)

    def is_due(self, epoch: int) -> bool:
        """Return True if `announce` would call any of the user's code."""
        return self.has_listeners and (epoch != self._epoch or bool(self._displaced))

    def announce(self, epoch: int) -> None:
        """Make sure that `epoch` is the last epoch that was set on each listener."""
        if epoch != self._epoch:
            listeners = self._listeners
        elif self._displaced:
            listeners = [listener for listener in self._listeners if id(listener) in self._displaced]
        else:
            return
        announce_epoch(listeners, epoch)
        self._epoch = epoch
        self._displaced = set()
        if listeners:
            for other in _announcers:
                other.notice(listeners, epoch)
            _announcers.add(self)

    def notice(self, listeners: list[Any], epoch: int) -> None:
        """Record that an announcer has set `epoch` on these objects."""
        if epoch != self._epoch:
            self._displaced |= set(map(id, listeners)) & set(map(id, self._listeners))


_announcers: "weakref.WeakSet[EpochAnnouncer]" = weakref.WeakSet()
