"""Gemma 4: two head sizes, late layers that borrow an earlier layer's cache, and an embedding for each layer."""

from dataclasses import replace

from minillm.arch.families import gemma2, gemma3
from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec
from minillm.errors import ModelError


def read(keys: Keys) -> ModelSpec:
    depth = len(keys.layers)
    first_borrower = depth - keys.count("attention.shared_kv_layers", 0, least=0, most=depth - 1)
    lenders: dict[bool, int] = {}  # the last layer with a cache of its own, sliding or not
    mixers = []
    for layer in keys.layers:
        slides = keys.slides(layer, period=6)
        attention = keys.attention(layer, neox=True, suffix="_swa" if slides else "", scale=1.0)
        attention = replace(attention, head_norms=True, value_norm=True, keys_as_values=not slides)
        if layer < first_borrower:
            lenders[slides] = layer
        elif slides in lenders:
            attention = replace(attention, borrows=lenders[slides])
        else:
            raise ModelError(f"the model's layer {layer} shares keys and values, but no layer of its kind has any")
        mixers.append(gemma3.sliding(keys, attention) if slides else attention)
    layer_embedding = keys.count("embedding_length_per_layer_input", least=0)
    model = gemma2.model(keys, mixers, softcap=30.0).with_experts(beside_dense=True)
    return replace(model, layer_embedding=layer_embedding)
