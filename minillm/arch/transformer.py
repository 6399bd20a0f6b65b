"""The plain transformer: Llama's forward pass, from token ids to logits. Unusual families compose their own.

Nothing is computed here. Each line adds operations to a graph, which a backend then runs, and every value has one
row a token. Each tensor is asked for with its shape, which is how a file is checked.
"""

from minillm.arch.blocks import attention, feed_forward, head
from minillm.arch.images import with_images
from minillm.arch.parameters import Layer, Parameters
from minillm.program import Add, Op


def plain_layer(x: Op, block: Parameters) -> Op:
    # Let each token draw on the earlier ones.
    x = Add(x, attention(block.norm("attn_norm", x), block))
    # Transform each token by itself.
    return Add(x, feed_forward(block.norm("ffn_norm", x), block))


def transformer(model: Parameters, layer: Layer = plain_layer) -> Op:
    # Look each token up. x is the residual stream, which every layer reads and adds to.
    x = with_images(model.embed("token_embd"), model)
    x = model.stack(x, layer)
    # Score every token of the vocabulary.
    return head(model.norm("output_norm", x), model)
