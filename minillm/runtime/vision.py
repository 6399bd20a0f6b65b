"""A model's projector at work: pictures become runs of a prompt's tokens, whose rows are encoded when they are needed.

A prompt needs only each picture's layout. A tile is encoded when a step reaches it, so one that lies inside a reused
prefix never is.
"""

import hashlib
import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import PIL
from numpy.typing import NDArray

from minillm.arch.vision import read_projector
from minillm.backends.base import Backend
from minillm.errors import MinillmError
from minillm.files.gguf import read_gguf
from minillm.images.picture import Picture
from minillm.runtime.encoder import Encoder
from minillm.runtime.identity import content_hash
from minillm.runtime.model_file import ModelFile
from minillm.runtime.prompt import Chunk
from minillm.runtime.request import Request
from minillm.runtime.sequence import Runner

KEPT_BYTES = 128 << 20  # of encoded tiles, for a picture that comes again after other text
Inputs = dict[str, NDArray[Any]]
_Key = tuple[int | None, str | bytes | int]  # owners share no tiles, as they share no prefixes


class _Run(NamedTuple):
    """A tile's place in a prompt, without its pixels."""

    tokens: int
    causal: bool
    grid: tuple[int, int] | None


class Layout(NamedTuple):
    markers: list[str]  # the text before each run, and after the last
    runs: list[_Run]

    @property
    def tokens(self) -> int:
        """Without those of the markers."""
        return sum(run.tokens for run in self.runs)


class Rows(Inputs):
    """A chunk's inputs, which are empty except while its tokens are computed."""

    def __init__(self, picture: Picture, tile: int) -> None:
        self.picture, self.tile = picture, tile


class Vision:
    def __init__(self, path: Path, file: ModelFile, runner: Runner, backend: Backend) -> None:
        self._projector = projector = read_projector(gguf := read_gguf(path), file.spec)
        self.placeholder: str = projector.placeholder
        token = file.tokenizer.encode(projector.token, special=True)
        self._token = token[0] if len(token) == 1 else 0  # it is never embedded, so any will do
        self._identity = f"{content_hash(gguf)} {PIL.__version__}".encode()  # saved prompts outlive both
        self._encoder = Encoder(projector, runner, backend)
        self._layouts: WeakKeyDictionary[Picture, Layout] = WeakKeyDictionary()
        self._decoding = threading.Lock()  # one picture at a time, however many callers there are
        self._kept: dict[_Key, Inputs] = {}  # the least recently used first
        self._lent: dict[int, Rows] = {}  # by their ids
        self._open: tuple[_Key, list[Any]] | None = None  # the key and the tiles of the picture being encoded
        self._work: tuple[_Key, Generator[float, None, Inputs]] | None = None

    def layout(self, picture: Picture) -> Layout:
        """This refuses a damaged picture. Its pixels are not kept, since many requests may be waiting."""
        with self._decoding:
            if picture not in self._layouts:
                layout = Layout([""], [])
                for part in self._projector.lay_out(picture.pixels()):
                    if isinstance(part, str):
                        layout.markers[-1] += part
                    else:
                        layout.runs.append(_Run(part.tokens, part.causal, part.grid))
                        layout.markers.append("")
                self._layouts[picture] = layout
            return self._layouts[picture]

    def prompt(self, texts: list[list[int]], pictures: Sequence[Picture]) -> tuple[list[int], tuple[Chunk, ...]]:
        """`texts` are the ids before each of the pictures' tiles, and after the last."""
        ids, chunks = list(texts[0]), list[Chunk]()
        for picture in pictures:
            for tile, run in enumerate(self.layout(picture).runs):
                key = hashlib.sha256(b"%s %s %d" % (picture.key, self._identity, tile)).digest()
                chunks.append(Chunk(len(ids), len(ids) + run.tokens, key, Rows(picture, tile), run.causal, run.grid))
                ids += [self._token] * run.tokens + texts[len(chunks)]
        return ids, tuple(chunks)

    def encode(self, reached: list[tuple[Request, Chunk]]) -> None:
        """Before each step, with the tiles that its requests stand at.

        The others give their rows back, since a finished answer may be kept for long.
        """
        lent, self._lent = self._lent, {id(chunk.inputs): cast(Rows, chunk.inputs) for _, chunk in reached}
        for identity in lent.keys() - self._lent.keys():
            lent[identity].clear()
        if waiting := [(request, chunk) for request, chunk in reached if not chunk.inputs]:
            self._advance(waiting)

    def _advance(self, waiting: list[tuple[Request, Chunk]]) -> None:
        """One piece of the work that these requests wait for: of the tile that is under way, or else of the first."""
        keys = [(request.owner, chunk.key) for request, chunk in waiting]
        if missing := [key for key in keys if key not in self._kept]:
            # An interrupt ends a generator, so it is put back only after its piece.
            under_way, self._work = self._work, None
            if not (under_way and under_way[0] in missing):
                request, chunk = waiting[keys.index(missing[0])]
                under_way = missing[0], self._start(request.owner, cast(Rows, chunk.inputs))
            key, pieces = under_way
            waiters = [each for each, wanted in zip(waiting, keys, strict=True) if wanted == key]
            try:
                done, self._work = next(pieces), under_way
                for request, chunk in waiters:
                    request.encoded = chunk.start + done * (chunk.stop - chunk.start)
            except StopIteration as end:
                self._kept[key] = end.value
            except MinillmError as error:
                for request, _ in waiters:
                    request.cancel(error)
        for key, (_, chunk) in zip(keys, waiting, strict=True):
            if key in self._kept:
                self._kept[key] = self._kept.pop(key)
                self._lent[id(chunk.inputs)].update(self._kept[key])
        while sum(rows.nbytes for inputs in self._kept.values() for rows in inputs.values()) > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]

    def _start(self, owner: int | None, rows: Rows) -> Generator[float, None, Inputs]:
        key = owner, rows.picture.key
        if not (self._open and self._open[0] == key):
            parts = self._projector.lay_out(rows.picture.pixels())
            self._open = key, [part for part in parts if not isinstance(part, str)]
        tiles = self._open[1]
        if rows.tile == len(tiles) - 1:
            self._open = None
        return self._encoder.encode(tiles[rows.tile])

    def close(self) -> None:
        self._encoder.close()
