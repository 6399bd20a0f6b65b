"""Prompts kept on disk: what to save of a sequence, and how much of a prompt can be restored.

Pages and recurrent memory are written as they lie in memory, so a restored prefix gives the same bits. The disk is
used only on other threads, and whatever goes wrong there costs only computing the prompt.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash

from minillm.backends.cpu.codegen import open_library
from minillm.backends.cpu.engine import CpuEngine
from minillm.backends.cpu.erasure import erased_after
from minillm.backends.cpu.memory import allocate
from minillm.backends.cpu.state import PAGE, CpuState
from minillm.errors import MinillmError
from minillm.program import KVCache
from minillm.rounding import ceil_div
from minillm.runtime import prompt_store as store
from minillm.runtime.identity import model_hash, value_hash
from minillm.runtime.model_file import ModelFile
from minillm.runtime.prompt import Prompt
from minillm.runtime.prompt_store import KEY_BYTES, Entry, Piece
from minillm.runtime.request import Request
from minillm.runtime.sequence import Runner, Sequence

LEAST_TOKENS = 2 * PAGE  # a shorter sequence is not saved, unless it has an image, whose few tokens take long
_WORTH_READING = 16  # a prefix is read if one in so many of its tokens would otherwise be computed
_MEMORIES_APART = 16  # tokens. A closer snapshot saves less than it costs.
_MOST_WAITING = 8  # saves. Each keeps its pages in memory, so a slow disk loses some.
_BUSY_SECONDS, _IDLE_SECONDS = 0.001, 0.05  # that a step waits for the disk, with and without other requests to run
_READERS = 4  # threads, while no step needs the cores
_MEMORY = "memory"
_PAGE_KEYS = PAGE * KEY_BYTES
# With the backend's own, the code that decides what a sequence holds.
_SOURCES = ["arch/**/*.py", "files/*.py", "runtime/sequence.py", "runtime/prompt*.py", "images/*.py"]


class _Match(NamedTuple):
    entry: Entry
    keys: bytes
    stop: int  # the prompt has its tokens up to this position


class Lookup(NamedTuple):
    """What the disk has of a prompt."""

    shared: int = 0  # tokens
    length: int = 0  # of those, up to a position from which the engine can go on
    arrays: Mapping[tuple[int, str], np.ndarray] = {}  # by the page's index and the entry's part


class _Reading(NamedTuple):
    request: Request
    thread: threading.Thread
    result: list[Lookup]  # the last counts


class PromptCache:
    def __init__(self, runner: Runner, engine: CpuEngine, file: ModelFile, scales: list[float], scope: str) -> None:
        self._runner, self._plan, self._layout = runner, engine.plan, engine.new_state().layout
        self._file, self._scales, self._scope = file, scales, scope
        self._model, self._hashing = "", threading.Lock()
        self._unsaved: dict[Sequence, int] = {}  # each with how many of its pages need no saving until it ends
        self._reading: _Reading | None = None
        self._writers: list[threading.Thread] = []
        self._saved: set[Entry] = set()  # for conversations, since `settle` was last called

    def follow(self, sequence: Sequence) -> None:
        """A request has started on it."""
        self._unsaved[sequence] = sequence.computed // PAGE

    def save(self, busy: Collection[Sequence]) -> None:
        """A busy sequence is saved a page at a time, so that no burst of writing slows the steps or an exit."""
        for sequence, pages in list(self._unsaved.items()):
            if sequence not in busy:
                del self._unsaved[sequence]
                self._save(sequence, sequence.computed, whole=True)
            elif sequence.computed // PAGE > pages:
                self._unsaved[sequence] = sequence.computed // PAGE
                self._save(sequence, sequence.computed // PAGE * PAGE, whole=False)

    def settle(self) -> set[Entry]:
        """Wait until all is written. Returns the entries that were saved for conversations since the last call."""
        for writer in self._writers:
            writer.join()
        saved, self._saved = self._saved, set()
        return saved

    def _save(self, sequence: Sequence, length: int, whole: bool) -> None:
        self._writers = earlier = [writer for writer in self._writers if writer.is_alive()]
        images_end = max((chunk.stop for chunk in sequence.prompt.chunks if chunk.stop <= length), default=0)
        if (length < LEAST_TOKENS and not images_end) or len(earlier) >= (_MOST_WAITING if whole else 1):
            return
        state, last = cast(CpuState, sequence.state), 0
        wanted = sorted(key for key in state.pages if key[0] * PAGE < length and (whole or not key[1]))
        parts = [(min(length, (index + 1) * PAGE), str(pool), state.lend((index, pool))) for index, pool in wanted]
        for at, memory in sorted(sequence.memories().items()) if whole else ():
            if max(min(PAGE, images_end or PAGE), last + _MEMORIES_APART) <= at <= length or at == images_end > 0:
                parts, last = [*parts, (at, _MEMORY, memory)], at
        keys, root = sequence.prompt.content_keys(), self._root(sequence.prompt)
        self._writers = [*earlier, _in_background(partial(self._write, root, keys, parts), after=earlier)]

    def _write(self, root: str, keys: bytes, parts: list[tuple[int, str, np.ndarray]]) -> None:
        """Each part comes with the position that it ends at."""
        prefixes, model, pieces = _prefixes(root, keys), self._model_hash(), []
        for stop, part, array in sorted(parts, key=lambda each: each[0]):
            index = (stop - 1) // PAGE
            own, before = keys[index * _PAGE_KEYS : stop * KEY_BYTES], prefixes[index]
            entry = Entry(self._scope, before, store.extended(before, own), part, model)
            pieces.append(Piece(entry, own, len(array), partial(self._bytes, array, part, stop % PAGE)))
        if self._scope == store.RUN:
            self._saved.update(piece.entry for piece in pieces)
        known = store.entries()
        for entry, own, *_ in store.keep(pieces):
            # A page replaces what was saved of it while it had fewer tokens.
            lengths = range(KEY_BYTES, len(own), KEY_BYTES) if entry.part != _MEMORY else ()
            for shorter in known & {entry._replace(after=store.extended(entry.before, own[:n])) for n in lengths}:
                shorter.remove()

    def _bytes(self, array: np.ndarray, part: str, used: int) -> memoryview:
        return (erased_after(used, array, int(part), self._plan) if used and part != _MEMORY else array).data

    def fetch(self, request: Request, waiting: Collection[Request], cached: int, others_run: bool) -> Lookup | None:
        """What the disk has beyond the `cached` tokens; or None to ask again after a step, while it is being read.

        One prompt is read at a time, since the next may begin in the same way.
        """
        if self._reading and self._reading.request not in waiting and not self._reading.thread.is_alive():
            self._reading = None
        length = len(request.history)
        if not (self._reading and self._reading.request is request):
            if (length <= PAGE and not request.chunks) or not _is_worth_reading(request.prompt, cached, length):
                return Lookup()
            if not self._reading:
                prompt, threads, result = request.prompt, 1 if others_run else _READERS, [Lookup()]
                thread = _in_background(lambda: result.append(self._look_up(prompt, cached, threads)))
                self._reading = _Reading(request, thread, result)
        reading = self._reading
        reading.thread.join(_BUSY_SECONDS if others_run else _IDLE_SECONDS)
        if reading.thread.is_alive() or reading.request is not request:
            return None
        self._reading = None
        return reading.result[-1]

    def _look_up(self, prompt: Prompt, cached: int, threads: int) -> Lookup:
        root, keys, arrays = self._root(prompt), prompt.content_keys(), dict[Entry, np.ndarray | None]()
        while True:
            damaged = {entry for entry in arrays if arrays[entry] is None}
            matches = self._matches(root, keys[:-KEY_BYTES], damaged, bool(prompt.chunks))
            shared = max((match.stop for each in matches.values() for match in each), default=0)
            length, needed = self._longest(matches, prompt)
            if not _is_worth_reading(prompt, cached, length):
                return Lookup(shared)
            unread = [match for match in needed.values() if match.entry not in arrays]
            with ThreadPoolExecutor(threads) as pool:
                arrays.update(zip((match.entry for match in unread), pool.map(self._read, unread), strict=True))
            sound = {key: array for key, match in needed.items() if (array := arrays[match.entry]) is not None}
            if len(sound) == len(needed):
                return Lookup(shared, length, sound)

    def restored(self, prompt: Prompt, found: Lookup) -> Sequence:
        sequence = Sequence(self._runner)
        pages = {(index, int(part)): array for (index, part), array in found.arrays.items() if part != _MEMORY}
        cast(CpuState, sequence.state).adopt(pages)
        sequence.resume(prompt, found.length, found.arrays.get(((found.length - 1) // PAGE, _MEMORY)))
        sequence.rewind(found.length)
        return sequence

    def _matches(
        self, root: str, keys: bytes, damaged: set[Entry], has_image: bool
    ) -> dict[tuple[int, str], list[_Match]]:
        """The entries that begin with the same tokens as a page of the prompt, by that page's index and their part."""
        prefixes, matches = _prefixes(root, keys), defaultdict(list)
        indices, entries = {prefix: index for index, prefix in enumerate(prefixes)}, store.entries() - damaged
        if not any(entry.after in prefixes[1:2] or (has_image and entry.before == root) for entry in entries):
            return {}  # and the weights need not be hashed
        model = self._model_hash()
        for entry in entries:
            if entry.model == model and (index := indices.get(entry.before)) is not None:
                wanted = keys[index * _PAGE_KEYS : (index + 1) * _PAGE_KEYS]
                own = wanted if indices.get(entry.after) == index + 1 else entry.keys()
                count = min(len(own), len(wanted)) // KEY_BYTES
                differs = np.frombuffer(own, np.int64, count) != np.frombuffer(wanted, np.int64, count)
                count = int(differs.argmax()) if differs.any() else count
                if count and (entry.part != _MEMORY or count * KEY_BYTES == len(own)):
                    matches[index, entry.part].append(_Match(entry, own, index * PAGE + count))
        return matches

    def _longest(
        self, matches: dict[tuple[int, str], list[_Match]], prompt: Prompt
    ) -> tuple[int, dict[tuple[int, str], _Match]]:
        """The latest position for which every pool has its window, and any recurrent memory is there; and those."""
        best = {key: max(each, key=lambda match: match.stop) for key, each in matches.items()}
        memories = {match.stop: match for (_, part), each in matches.items() if part == _MEMORY for match in each}
        whole_chunks = [chunk for chunk in prompt.chunks if not chunk.causal]
        ends = [match.stop for match in best.values()] + [chunk.start for chunk in whole_chunks]
        for length in sorted(memories if self._runner.recurrent else ends, reverse=True):
            pages = [
                (index, str(pool))
                for pool, window in enumerate(self._layout.windows)
                for index in range(max(length - window, 0) // PAGE if window else 0, ceil_div(length, PAGE))
            ]
            covered = all(key in best and best[key].stop >= min(length, (key[0] + 1) * PAGE) for key in pages)
            if covered and not any(chunk.start < length < chunk.stop for chunk in whole_chunks):
                memory = {((length - 1) // PAGE, _MEMORY): memories[length]} if memories else {}
                return length, {key: best[key] for key in pages} | memory
        return 0, {}

    def _read(self, match: _Match) -> np.ndarray | None:
        part, layout = match.entry.part, self._layout
        array = allocate(layout.memory_bytes if part == _MEMORY else layout.page_bytes[int(part)], dense=True)
        return array if match.entry.read(match.keys, array.data) else None

    def _root(self, prompt: Prompt) -> str:
        """LongRoPE rotates every position differently once the whole sequence is long."""
        is_long = len(prompt.tokens) > self._runner.short_length
        return store.extended(self._scope, repr([prompt.owner, is_long]).encode())

    def _model_hash(self) -> str:
        with self._hashing:
            if not self._model:
                package, plan = Path(__file__).parents[1], self._plan
                sources = sorted(path for pattern in _SOURCES for path in package.glob(pattern))
                code = [xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in sources]
                types = [op.type for op in plan.program.ops if isinstance(op, KVCache)]
                content = model_hash(self._file, self._scales)
                self._model = value_hash([content, types, self._layout, open_library(plan.isa).fingerprint, code])
            return self._model


def _is_worth_reading(prompt: Prompt, cached: int, length: int) -> bool:
    spares_encoding = any(cached < chunk.stop <= length for chunk in prompt.chunks)
    return spares_encoding or length - cached > length // _WORTH_READING


def _in_background(work: Callable[[], Any], after: Collection[threading.Thread] = ()) -> threading.Thread:
    """A thread for each job, since a pool's threads would not survive a fork. Python waits for it at exit."""

    def run() -> None:
        for earlier in after:
            earlier.join()
        with suppress(OSError, MemoryError, MinillmError):
            work()

    (thread := threading.Thread(target=run, name="minillm-prompts", daemon=False)).start()
    return thread


def _prefixes(root: str, keys: bytes) -> list[str]:
    """The hash of the tokens before each page, up to the first that is not whole."""
    pages = (keys[stop - _PAGE_KEYS : stop] for stop in range(_PAGE_KEYS, len(keys) + 1, _PAGE_KEYS))
    return list(accumulate(pages, store.extended, initial=root))
