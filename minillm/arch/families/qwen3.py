"""Qwen3: a norm on each query and key head."""

from minillm.arch.keys import Keys
from minillm.arch.recipe import Recipe, Reranker
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    return keys.model([keys.attention(layer, neox=True, head_norms=True) for layer in keys.layers])


_RANKING_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)  # the one that it was trained with
RECIPE = Recipe(("qwen3",), defaults={"head_dim": 128}, reranker=Reranker("(?i)qwen3-reranker", _RANKING_PROMPT))
