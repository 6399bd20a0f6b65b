"""What a batch of requests and a batch of rows share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from minillm.commands.terminal import counted, note
from minillm.progress import meter

if TYPE_CHECKING:
    from minillm.runtime.options import LoadOptions
    from minillm.server.batch_identity import Run
    from minillm.server.service import Service


class Batching(NamedTuple):
    file: Path
    output: Path
    parallel: int
    quiet: bool
    system: str | None
    raw: bool
    load: "LoadOptions"

    def identify(self, service: "Service", **others: Any) -> "Run":
        from minillm.server.batch_identity import identify

        scales = [scale for _, scale in self.load.lora]
        return identify(service, scales, system=[self.system], raw=self.raw, cache_type=self.load.cache_type, **others)

    def meter(self, path: Path, noun: str) -> AbstractContextManager[Callable[[int, int], None]]:
        return meter(path, noun, shown=not self.quiet and str(self.output) != "-")

    def summarise(self, noun: str, answered: int, kept: int) -> None:
        if not self.quiet:
            note(f"{counted(answered, noun)} answered{f', and {kept:,} kept from before' * bool(kept)}.")
