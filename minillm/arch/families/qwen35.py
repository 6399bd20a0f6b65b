"""Qwen3.5: three gated delta-net layers to each layer of gated attention."""

from minillm.arch.keys import MAX_TAPS, Keys
from minillm.arch.spec import DeltaNetSpec, Mixer, ModelSpec

_MAX_STATE_SIZE = 256  # a head's memory is its square, which the size of the file does not bound


def read(keys: Keys) -> ModelSpec:
    delta_net = DeltaNetSpec(
        key_heads=keys.count("ssm.group_count"),
        value_heads=keys.count("ssm.time_step_rank"),
        head_size=keys.count("ssm.state_size", most=_MAX_STATE_SIZE),
        taps=keys.count("ssm.conv_kernel", least=2, most=MAX_TAPS),
    )
    # Its RoPE has sections for an image's rows and columns. For text they all hold the position, which is plain RoPE.
    mixers: list[Mixer] = [
        delta_net
        if keys.marked(layer, "attention.recurrent_layers", "full_attention_interval", period=4)
        else keys.attention(layer, neox=True, head_norms=True, gated=True)
        for layer in keys.layers
    ]
    return keys.model(mixers, ffn_norm="post_attention_norm")
