"""How attention is shared out among workgroups."""

import math
from typing import NamedTuple

from minillm import program as ops
from minillm.backends.vulkan.hardware import DeviceInfo
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.spirv import Kernel
from minillm.errors import BackendError
from minillm.rounding import ceil_div

SHALLOW = 512  # the least depth that steps are recorded for; only a longer past is cut into parts
_MOST_QUERIES = 8  # in a workgroup; each takes 8 registers of sums
_MOST_PARTS = 32
_LOADS_IN_FLIGHT = 8  # hides a GPU's latency; a software driver would only compile for longer


class AttentionShape(NamedTuple):
    """The constants of attention.comp, and then the parts that the past is cut into."""

    threads: int
    size: int  # of a value
    heads: int  # in a workgroup
    tokens: int
    loads: int
    q8_0: int
    key_size: int
    latent: int
    parts: int

    @property
    def kernel(self) -> Kernel:
        return Kernel("attention", tuple(self[:-1]))

    def grid(self, heads: int, tokens: int) -> tuple[int, int, int]:
        return heads // self.heads, ceil_div(tokens, self.tokens), self.parts


def attention_shape(info: DeviceInfo, op: ops.Attention, tokens: int, spans: int, past: int) -> AttentionShape:
    size, key_size, latent = op.cache.value_size, op.cache.head_size, op.cache.latent
    heads, threads = op.heads, min(256 if tokens == spans else 128, info.most_threads)
    fitting = (info.shared_bytes - 32 * threads) // (4 * (padded(key_size) + latent * padded(size)) + 5 * threads)
    if fitting < 1 or padded(size) > 8 * threads:
        raise BackendError(f"attention heads of {size} are too large for {info.name}; use --backend cpu")

    # Queries in one workgroup share their loads, but the device must have enough workgroups first.
    enough = 2 * info.cores
    most_parts = min(_MOST_PARTS, past // threads, info.most_groups) if past > SHALLOW else 1
    queries = max(1, min(_MOST_QUERIES, fitting, tokens * heads * most_parts // enough))
    group_heads = max(count for count in range(1, queries + 1) if op.group % count == 0)
    group_tokens = queries // group_heads if spans == 1 and tokens > 1 else 1
    group_tokens = 1 << group_tokens.bit_length() - 1  # so that few kernels are ever compiled
    loads = math.gcd(padded(size) // 8, padded(key_size) // 8, 1 if info.software else _LOADS_IN_FLIGHT)
    whole = AttentionShape(
        threads, size, group_heads, group_tokens, loads, op.cache.type == "q8_0", key_size, latent, parts=1
    )
    return whole._replace(parts=min(most_parts, ceil_div(2 * enough, math.prod(whole.grid(heads, tokens)))))
