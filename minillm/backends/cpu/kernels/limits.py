"""Kernels that only measure the machine: how fast it reads memory, and how fast it multiplies int8."""

from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.records import LINE
from minillm.backends.cpu.vector import I8, I32, U8, Int, Pointer, Variable, constant, loop

DOTS_A_ROUND = 12  # independent sums, enough to hide the latency
_BYTES_IN_FLIGHT = 2048


def read(isa: Isa, streams: int, *, out: Pointer, source: Pointer, size: Int) -> None:
    """A line from each stream in turn: the fastest order found."""
    words = LINE // I32.size
    total = Variable(constant(0, I32, words))
    starts = [source + size / streams * stream for stream in range(streams)]
    for at in loop(size / streams, LINE):
        for start in starts:
            (start + at + _BYTES_IN_FLIGHT // streams).prefetch()
            total.set(total.get() + (start + at).load(I32, words))
    out.store(total.get().fold())


def multiply(isa: Isa, *, out: Pointer, source: Pointer, rounds: Int) -> None:
    activations, codes = source.load(I8, 4 * isa.lanes), Variable(source.load(U8, 4 * isa.lanes))
    sums = [Variable(isa.dot(None, codes.get(), activations)) for _ in range(DOTS_A_ROUND)]
    for _ in loop(rounds):
        for running in sums:
            codes.set(isa.pin(codes.get()) if isa.register_class else codes.get() + 1)  # or LLVM multiplies just once
            running.set(isa.pin(isa.dot(running.get(), codes.get(), activations)))
    for index, running in enumerate(sums):
        (out + index * 4 * isa.lanes).store(running.get())
