"""The models that a server offers. They load on demand, and the least recently used make room."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from minillm.arch import read_spec
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile
from minillm.hub import library
from minillm.hub.projectors import find_projector
from minillm.runtime.model_file import Purpose
from minillm.server.errors import ApiError
from minillm.server.footprint import Footprint
from minillm.server.offers import Offer, called, one_of_each
from minillm.server.service import Service


@dataclass
class Loaded:
    offer: Offer
    service: Service
    footprint: Footprint
    generates: bool = False
    users: int = 0
    idle_seconds: float = math.inf  # after which it is unloaded
    expires: float = math.inf  # as time.time() counts
    timer: threading.Timer | None = None

    @property
    def size(self) -> int:
        return self.footprint.generating if self.generates else self.footprint.loaded


class Catalogue:
    def __init__(
        self,
        given: Mapping[str, Path],
        load: Callable[[str, Path], Service],
        measure: Callable[[Path], Footprint],
        memory: float,
        mmproj: Path | None = None,
    ) -> None:
        """With none `given`, it offers what is downloaded. `measure` gives the bytes of `memory` that one takes."""
        self._given = [Offer(name, path.absolute, path) for name, path in given.items()]
        self._load, self._measure, self._memory = load, measure, memory
        self._mmproj = mmproj
        self._loaded: dict[str, Loaded] = {}  # least recently used first
        self._changed, self._loading = threading.Condition(), threading.Lock()
        self._making_room = False  # a load waits for room, so no model takes new work

    def offers(self) -> list[Offer]:
        return self._given or [*map(Offer.of, library.downloaded())]

    def loaded(self) -> list[Loaded]:
        return list(self._loaded.values())

    def projector(self, model: Path) -> Path | None:
        return self._mmproj or find_projector(model)

    def find(self, name: str, purpose: Purpose | None = None, strictly: bool = False) -> Offer:
        """By its name, or a unique part of it. A name is only ever compared, and never opened.

        Unless it is taken `strictly`, a name that fits none means the only model, or the only one for the `purpose`.
        """
        if known := self._loaded.get(name):
            return known.offer
        models = [] if self._given else library.downloaded()
        with suppress(ModelError):
            if model := library.find(name, models):
                return Offer.of(model)
        offers = self._given or [*map(Offer.of, models)]
        fits = one_of_each(called(name, offers))
        candidates = fits if fits or strictly else one_of_each(offers)
        if len(candidates) > 1 and purpose:
            candidates = [offer for offer in candidates if offer.purpose == purpose]
        if len(candidates) != 1:
            names = ", ".join(offer.name for offer in (fits or offers)[:20]) or "none"
            problem = "several models fit" if fits else "there is no model"
            remedy = "; run `minillm pull MODEL`, since a request never downloads one" * (not (fits or self._given))
            raise ApiError(400 if fits else 404, f"{problem} {name[:200]!r}; this server has {names}{remedy}", "model")
        return candidates[0]

    def acquire(self, name: str, purpose: Purpose | None = None) -> Loaded:
        """It stays loaded until it is released. This may wait for a load, or for another model to finish."""
        offer = self.find(name, purpose)
        if held := self._hold(offer.name):
            return held
        with self._loading:
            if held := self._hold(offer.name):
                return held
            footprint = self._measure(path := offer.path())
            self._make_room(footprint.loaded)
            loaded = Loaded(offer, self._load(offer.name, path), footprint, users=1)
            with self._changed:
                self._loaded[offer.name] = loaded
            return loaded

    def count_sequences(self, loaded: Loaded) -> None:
        """It is about to generate. If that takes more memory, idle models make room now, and others as they end."""
        with self._changed:
            loaded.generates = True
            self._trim()

    def release(self, loaded: Loaded, idle_seconds: float | None = None) -> None:
        with self._changed:
            loaded.users -= 1
            loaded.idle_seconds = loaded.idle_seconds if idle_seconds is None else idle_seconds
            loaded.expires = time.time() + loaded.idle_seconds
            if loaded.timer:
                loaded.timer.cancel()
            if not loaded.users and loaded.idle_seconds < threading.TIMEOUT_MAX:
                loaded.timer = threading.Timer(loaded.idle_seconds, self._expire, [loaded])
                loaded.timer.daemon = True
                loaded.timer.start()
            self._trim()
            self._changed.notify_all()

    def close(self) -> None:
        for loaded in self.loaded():
            self._unload(loaded)

    def _hold(self, name: str) -> Loaded | None:
        with self._changed:
            self._changed.wait_for(lambda: not self._making_room)
            if loaded := self._loaded.pop(name, None):
                self._loaded[name] = loaded
                loaded.users += 1
            return loaded

    def _make_room(self, size: int) -> None:
        """A model that is over the limit by itself runs alone."""
        with self._changed:
            while self._loaded and size + sum(each.size for each in self.loaded()) > self._memory:
                if idle := next((each for each in self.loaded() if not each.users), None):
                    self._unload(idle)
                else:
                    self._making_room = True
                    self._changed.wait()
            self._making_room = False
            self._changed.notify_all()

    def _trim(self) -> None:
        for idle in [each for each in self.loaded() if not each.users]:
            if len(self._loaded) > 1 and sum(each.size for each in self.loaded()) > self._memory:
                self._unload(idle)

    def _expire(self, loaded: Loaded) -> None:
        with self._changed:
            if not loaded.users and loaded.timer is threading.current_thread():
                self._unload(loaded)

    def _unload(self, loaded: Loaded) -> None:
        with self._changed:
            if self._loaded.get(loaded.offer.name) is loaded:
                del self._loaded[loaded.offer.name]
                loaded.service.runtime.close()


def capped_context(gguf: GgufFile, cap: int) -> int:
    """One -c must do for models of every length, so none gets more than it was made for."""
    spec = read_spec(gguf)
    return min(cap, spec.context, (spec.pooling and spec.pooling.longest) or cap)
