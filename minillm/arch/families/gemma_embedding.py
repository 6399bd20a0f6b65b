"""EmbeddingGemma: Gemma 3 in which a token sees both ways, so a window reaches half as far."""

from dataclasses import replace

from minillm.arch.families import gemma2, gemma3
from minillm.arch.keys import MEAN, Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    mixers = []
    for layer in keys.layers:
        attention = keys.attention(layer, neox=True, head_norms=True, causal=False)
        if keys.slides(layer, period=6):
            attention = gemma3.sliding(keys, attention)
            attention = replace(attention, window=attention.window // 2 + 1)
        mixers.append(attention)
    return gemma2.model(keys, mixers, softcap=0.0)


RECIPE = gemma3.RECIPE._replace(
    model_types=("gemma3_text",),
    keys=lambda config: gemma3.checkpoint_keys(config) | {"attention.causal": False, "pooling_type": MEAN},
    defaults={**gemma3.RECIPE.defaults, "use_bidirectional_attention": False},
    requires={**gemma3.RECIPE.requires, "use_bidirectional_attention": True},
    classes="TextModel$",
)
