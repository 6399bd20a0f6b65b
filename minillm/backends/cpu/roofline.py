"""How fast this machine reads memory and multiplies int8, when it does nothing else."""

from minillm.backends.base import Limits
from minillm.backends.cpu.kernels import Kernel, limits
from minillm.backends.cpu.kernels.layout import QUAD
from minillm.backends.cpu.memory import allocate
from minillm.backends.cpu.schedule import Operand
from minillm.backends.cpu.team import Team
from minillm.rounding import round_up

COLD_BYTES = 512 << 20  # more than a last-level cache holds
READ_PATTERNS = (1, 4, 8)  # streams that a thread reads side by side
_PAGE_BYTES = 4096
_MULTIPLY_ROUNDS = 80_000


class Roofline:
    def __init__(self, team: Team) -> None:
        self._team, self._pieces = team, 16 * team.threads
        # An odd number of pages staggers the streams over the cache's sets.
        self._piece_bytes = round_up(COLD_BYTES // self._pieces, 2 * _PAGE_BYTES) + _PAGE_BYTES
        self._source = allocate(self._pieces * self._piece_bytes, dense=True)
        self._source[:] = 1
        self._out = Operand(allocate(self._pieces * _PAGE_BYTES), _PAGE_BYTES)

    def read_rate(self, streams: int) -> float:
        """Bytes a second, in one try."""
        kernel, size = Kernel(limits.read, (streams,)), self._piece_bytes
        seconds = self._team.for_rows(
            self._pieces, kernel, out=self._out, source=Operand(self._source, size), size=size
        )
        return len(self._source) / seconds

    def multiply_rate(self) -> float:
        """Multiply-adds a second, in one try."""
        kernel, rounds = Kernel(limits.multiply), _MULTIPLY_ROUNDS
        seconds = self._team.for_rows(self._pieces, kernel, out=self._out, source=self._source, rounds=rounds)
        return self._pieces * rounds * limits.DOTS_A_ROUND * QUAD * self._team.library.isa.lanes / seconds

    def limits(self, tries: int = 7) -> Limits:
        """The best of several tries, since a limit is what the machine can do when nothing interferes."""
        reads = [self.read_rate(streams) for _ in range(tries) for streams in READ_PATTERNS]
        return Limits(max(reads), max(self.multiply_rate() for _ in range(tries)))
