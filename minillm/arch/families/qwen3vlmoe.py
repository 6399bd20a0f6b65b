"""Qwen3-VL with experts."""

from minillm.arch.families import qwen3moe, qwen3vl
from minillm.arch.recipe import Source

read = qwen3vl.read


RECIPE = qwen3vl.RECIPE._replace(
    model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
    defaults={"rope_theta": 5e5},
    requires=qwen3moe.RECIPE.requires,
    layer_names={
        "ffn_gate_exps": [Source("mlp.experts.gate_up_proj", 0, transposed=True)],
        "ffn_up_exps": [Source("mlp.experts.gate_up_proj", 1, transposed=True)],
        "ffn_down_exps": [Source("mlp.experts.down_proj", transposed=True)],
    },
)
