"""Qwen3-Next: Qwen3.5 with experts, except that a delta net's projections are laid out key head by key head."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minillm.arch.families import qwen35, qwen35moe
from minillm.arch.keys import Keys
from minillm.arch.parameters import Linear, Parameters
from minillm.arch.recipe import Config, Order, Source
from minillm.arch.spec import Mixer, ModelSpec
from minillm.errors import ModelError

read_head = qwen35moe.read_head


@dataclass(frozen=True)
class _GroupedSpec(qwen35.DeltaNetSpec):
    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ModelError(
                f"the model's {self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
            )

    @property
    def key_run(self) -> int:
        return self.value_heads // self.key_heads

    def _rows(self, *sizes: int) -> list[NDArray[np.integer]]:
        """Each part's rows, in a tensor that has parts of these sizes for one key head after another."""
        rows = np.arange(self.key_heads * sum(sizes)).reshape(self.key_heads, -1)
        return [part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]

    def stacked_rows(self) -> dict[str, NDArray[np.integer]]:
        """Of the one projection that checkpoints and early files have."""
        *qkv, gate = self._rows(*(self.head_size * run for run in (1, 1, self.key_run, self.key_run)))
        return {"attn_qkv": np.concatenate(qkv), "attn_gate": gate}

    def linears(self, block: Parameters, columns: int) -> dict[str, Linear]:
        widths = {"attn_qkv": sum(self.widths), "attn_gate": self.widths[2]}
        if "ssm_in.weight" in block:
            stacked = block.linear("ssm_in", columns, sum(widths.values()))
            linears = {name: block.adapted(name, stacked.take(rows)) for name, rows in self.stacked_rows().items()}
        else:
            linears = {name: block.linear(name, columns, rows) for name, rows in widths.items()}
        both = block.linear("ssm_ba", columns, 2 * self.value_heads)
        beta, alpha = map(both.take, self._rows(self.key_run, self.key_run))
        return linears | {"ssm_beta": beta, "ssm_alpha": alpha}


def read(keys: Keys) -> ModelSpec:
    return qwen35moe.read(keys, _GroupedSpec)


def _keys(config: Config) -> dict[str, Any]:
    return qwen35moe.RECIPE.keys(config) | {"rope.dimension_sections": None}


def _orders(mixer: Mixer) -> dict[str, Order]:
    parts = mixer.stacked_rows() if isinstance(mixer, _GroupedSpec) else {}
    return {name: (rows, None) for name, rows in parts.items()}


RECIPE = qwen35moe.RECIPE._replace(
    model_types=("qwen3_next",),
    keys=_keys,
    requires={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    layer_names={
        **qwen35moe.RECIPE.layer_names,
        **{name: [Source("linear_attn.in_proj_qkvz", shared=True)] for name in ("attn_qkv", "attn_gate")},
        "ssm_ba": "linear_attn.in_proj_ba",
    },
    orders=_orders,
)
