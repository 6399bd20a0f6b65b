"""Granite with experts."""

from minillm.arch.families import granite
from minillm.arch.recipe import Source

read = granite.read


RECIPE = granite.RECIPE._replace(
    model_types=("granitemoe", "granitemoeshared", "granitemoehybrid"),
    requires={},
    layer_names={
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        "ffn_gate_exps": [Source("block_sparse_moe.input_linear", 0)],
        "ffn_up_exps": [Source("block_sparse_moe.input_linear", 1)],
        "ffn_down_exps": "block_sparse_moe.output_linear",
        "ffn_gate_shexp": [Source("shared_mlp.input_linear", 0)],
        "ffn_up_shexp": [Source("shared_mlp.input_linear", 1)],
        "ffn_down_shexp": "shared_mlp.output_linear",
    },
)
