"""What encoders build their layers from. Each value has one row a patch, until patches are merged into tokens."""

from dataclasses import dataclass, replace
from functools import reduce

from minillm.arch.blocks import qkv
from minillm.arch.parameters import Linear, Parameters
from minillm.arch.rope import planar_rotation
from minillm.errors import ModelError
from minillm.program import Activate, Add, Attention, KVCache, Op, Rope, RoundedMatmul


@dataclass(frozen=True)
class Tower(Parameters):
    """The tensors of an encoder, or of one of its layers."""

    swapped: bool = False  # old files have ffn_up and ffn_down under each other's names

    @property
    def prefix(self) -> str:
        return f"v.blk.{self.index}." if self.index >= 0 else ""

    @property
    def blocks(self) -> list["Tower"]:
        return [replace(self, index=index) for index in range(len(self.spec.layers))]

    def adapted(self, name: str, linear: Linear) -> Linear:
        """An encoder takes no adapters. It is always given many patches, for which a faster product pays."""
        return replace(linear, product=RoundedMatmul) if RoundedMatmul.takes(linear.weights) else linear

    def convolution(self, name: str, patch: int) -> Linear:
        """One whose stride is its size, which is a projection of each patch."""
        width = self.spec.width
        held = self.matrix(name, patch, patch, 3, width)
        weights = replace(held, columns=3 * patch**2, data=held.data.reshape(width, held.data.size // width))
        return Linear(weights, bias=self.optional("v.patch_embd.bias", width))


def vit_layer(x: Op, block: Tower, rope_base: float = 0) -> Op:
    """The plain vision transformer's, as SigLIP has it."""
    normed = block.layer_norm("ln1", x)
    queries, keys, values = (linear(normed) for linear in qkv(normed, block).values())
    if rope_base:
        queries, keys = (turned(heads, block, rope_base, ("row", "column")) for heads in (queries, keys))
    x = Add(x, block.project("attn_out", attend(queries, keys, values, block), x.width))
    up, down = ("ffn_down", "ffn_up") if block.swapped else ("ffn_up", "ffn_down")
    widened = block.project(up, block.layer_norm("ln2", x), block.layer.hidden)
    return Add(x, block.project(down, Activate(widened, "gelu"), x.width))


def siglip(x: Op, tower: Tower) -> Op:
    return tower.layer_norm("v.post_ln", reduce(vit_layer, tower.blocks, x))


def attend(queries: Op, keys: Op, values: Op, block: Tower) -> Op:
    """Every patch sees every other."""
    return Attention(queries, KVCache(keys, values, block.attention.head_size), block.attention.scale, causal=False)


def turned(heads: Op, block: Tower, base: float, axes: tuple[str, str]) -> Op:
    if (size := block.attention.head_size) % 4:
        raise ModelError(f"RoPE over two axes cannot turn heads of {size} columns")
    return Rope(heads, size, planar_rotation(size, base, axes))


def two_layers(x: Op, tower: Tower, first: str, second: str, hidden: int, width: int) -> Op:
    """The small network that takes merged patches to the decoder's width."""
    return tower.project(second, Activate(tower.project(first, x, hidden), "exact_gelu"), width)
