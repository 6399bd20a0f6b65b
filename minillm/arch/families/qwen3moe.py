"""Qwen3 with experts."""

from minillm.arch.families import qwen3
from minillm.arch.recipe import Recipe

read = qwen3.read


RECIPE = Recipe(
    ("qwen3_moe",),
    defaults={"norm_topk_prob": False},
    requires={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
)
