"""A sequence's KV cache and recurrent memory, on the device."""

import numpy as np

from minillm import program as ops
from minillm.backends.base import REWIND, State
from minillm.backends.vulkan.device import Arena, Device, Region
from minillm.backends.vulkan.dispatch import Copy, run_once
from minillm.backends.vulkan.layout import padded
from minillm.program import Op, Program
from minillm.rounding import ceil_div

BATCH = 512
_FIRST_CAPACITY = 1024


class StatePlan:
    """Numbers a state's buffers: each cache's keys and values, then each recurrent memory."""

    def __init__(self, program: Program) -> None:
        self.slots: dict[Op, int] = {}
        self.position_bytes: list[int] = []
        self.memory_bytes: list[int] = []
        # A sliding layer's cache is a ring, with room for its window, a step and a rewind.
        self.windows = {
            op: window for op, window in program.windows.items() if 0 < window < 2**30 and not program.pooled
        }
        self.rings: dict[Op, int] = {op: 1 << (w + BATCH + REWIND - 1).bit_length() for op, w in self.windows.items()}
        self._most_positions: list[int] = []
        for op in program.ops:
            if isinstance(op, ops.KVCache):
                self.slots[op] = len(self.position_bytes)
                for codes in map(padded, (op.head_size, op.value_size)):  # as shaders/cache.glsl lays a row out
                    head_bytes = 2 * codes if op.type == "f16" else codes + 4 * ceil_div(codes, 64)
                    self.position_bytes.append(op.heads * head_bytes)
                self._most_positions += [self.rings.get(op, 2**32)] * 2
        for op in program.ops:
            if op.memory_floats:
                self.slots[op] = len(self)
                self.memory_bytes.append(4 * op.memory_floats)

    def __len__(self) -> int:
        return len(self.position_bytes) + len(self.memory_bytes)

    def cache_bytes(self, positions: int) -> list[int]:
        limits = zip(self.position_bytes, self._most_positions, strict=True)
        return [size * min(positions, most) for size, most in limits]

    def bytes(self, positions: int) -> int:
        return sum(self.cache_bytes(positions)) + sum(self.memory_bytes)


class VulkanState(State):
    """Shaders find its buffers through each step's table of addresses, so one recording serves every state."""

    def __init__(self, device: Device, plan: StatePlan, context: int) -> None:
        self._device, self._plan, self._context = device, plan, context
        self._capacity = 0
        self.furthest = 0  # where the rings' latest positions end
        self.caches: list[Region] = []
        self._memories = Arena.holding(device, plan.memory_bytes)
        self.addresses = np.array([0] * len(plan.position_bytes) + [m.address for m in self._memories], np.uint64)

    def resumable(self, length: int) -> int:
        plan = self._plan
        whole = (max(length - window, 0) >= self.furthest - plan.rings[op] for op, window in plan.windows.items())
        return length if all(whole) else 0

    def prepare(self, start: int, stop: int) -> None:
        self.furthest = max(self.furthest, stop) if start else stop
        self.reserve(stop)

    def reserve(self, positions: int) -> None:
        if positions <= self._capacity:
            return
        capacity = min(self._context, max(positions, _FIRST_CAPACITY, self._capacity * 3 // 2))
        caches = Arena.holding(self._device, self._plan.cache_bytes(capacity))
        self._copy(self.caches, caches)
        self.caches, self._capacity = caches, capacity
        self.addresses[: len(caches)] = [region.address for region in caches]

    def share_of(self, whole: "VulkanState", first: int) -> None:
        """Use another state's KV cache from a position on, for one step."""
        sizes = np.array(self._plan.position_bytes, np.uint64)
        self.addresses[: len(sizes)] = whole.addresses[: len(sizes)] + first * sizes

    def snapshot(self) -> list[Region]:
        snapshot = Arena.holding(self._device, self._plan.memory_bytes)
        self._copy(self._memories, snapshot)
        return snapshot

    def restore(self, snapshot: list[Region]) -> None:
        self._copy(snapshot, self._memories)

    def copy_cache(self, source: "VulkanState", length: int) -> None:
        if length and source is not self:
            self.reserve(length)
            sizes = zip(source.caches, self._plan.cache_bytes(length), strict=True)
            self._copy([cache.part(0, size) for cache, size in sizes], self.caches)
            self.furthest = source.furthest

    def _copy(self, sources: list[Region], targets: list[Region]) -> None:
        if sources:
            run_once(self._device, [Copy(*pair) for pair in zip(sources, targets, strict=True)])
