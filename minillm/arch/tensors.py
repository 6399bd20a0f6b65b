"""The tensors that a ModelSpec calls for, and the check of a file against them."""

from collections.abc import Container

from minillm.arch.spec import AttentionSpec, ConvSpec, DeltaNetSpec, LayerSpec, ModelSpec
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile
from minillm.quant.formats import FAST_TYPES

Shapes = dict[str, tuple[int, ...]]  # in GGUF's order: columns, then rows


class _Listing:
    """Collects shapes under one prefix. `present` settles what is optional."""

    def __init__(self, shapes: Shapes, present: Container[str], prefix: str = "") -> None:
        self.shapes, self.present, self.prefix = shapes, present, prefix

    def has(self, name: str) -> bool:
        return self.prefix + name in self.present

    def add(self, name: str, *shape: int, optional: bool = False) -> None:
        if optional and not self.has(name):
            return
        if self.shapes.setdefault(self.prefix + name, shape) != shape:
            raise ModelError(f"the model's layers disagree on the shape of {name!r}; the file is damaged")

    def norms(self, size: int, *names: str) -> None:
        for name in names:
            self.add(f"{name}.weight", size)

    def linear(self, name: str, columns: int, rows: int) -> None:
        self.add(f"{name}.weight", columns, rows)
        self.add(f"{name}.scale", 1, optional=True)
        self.add(f"{name}.bias", rows, optional=True)

    def linears(self, fused: str, columns: int, **rows: int) -> None:
        """Projections of one input, which a file holds apart or stacked in one tensor."""
        if self.has(f"{fused}.weight"):
            self.linear(fused, columns, sum(rows.values()))
            for name, count in rows.items():
                self.add(f"{name}.bias", count, optional=True)
        else:
            for name, count in rows.items():
                self.linear(name, columns, count)


def tensor_shapes(spec: ModelSpec, present: Container[str]) -> Shapes:
    """Every required tensor, and each optional one that is `present`."""
    shapes: Shapes = {}
    model = _Listing(shapes, present)
    model.add("token_embd.weight", spec.width, spec.vocabulary)
    model.norms(spec.width, spec.output_norm)
    if model.has("output.weight"):
        model.linear("output", spec.width, spec.vocabulary)
    if spec.layer_embedding:
        model.add("per_layer_token_embd.weight", spec.layer_embedding * len(spec.layers), spec.vocabulary)
        model.linear("per_layer_model_proj", spec.width, spec.layer_embedding * len(spec.layers))
        model.norms(spec.layer_embedding, "per_layer_proj_norm")
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.rope and layer.mixer.rope.divisors:
            for name in ("rope_freqs", "rope_factors_long", "rope_factors_short"):
                model.add(f"{name}.weight", layer.mixer.rope.size // 2, optional=True)
        _list_layer(_Listing(shapes, present, f"blk.{index}."), spec, layer)
    return shapes


def _list_layer(block: _Listing, spec: ModelSpec, layer: LayerSpec) -> None:
    width = spec.width
    block.norms(width, "attn_norm", spec.ffn_norm)
    match layer.mixer:
        case AttentionSpec():
            _list_attention(block, width, layer.mixer)
        case DeltaNetSpec(value_heads=heads, head_size=head_size, taps=taps, widths=widths):
            block.linears("attn_qkv_gate", width, attn_qkv=sum(widths), attn_gate=widths[2])
            block.linears("ssm_beta_alpha", width, ssm_beta=heads, ssm_alpha=heads)
            block.add("ssm_conv1d.weight", taps, sum(widths))
            block.add("ssm_dt.bias", heads)
            block.add("ssm_a", heads)
            block.norms(head_size, "ssm_norm")
            block.linear("ssm_out", widths[2], width)
        case ConvSpec(taps=taps):
            block.linear("shortconv.in_proj", width, 3 * width)
            block.add("shortconv.conv.weight", taps, width)
            block.linear("shortconv.out_proj", width, width)
    if not spec.fused_gate:
        block.linear("ffn_gate", width, layer.hidden)
    block.linear("ffn_up", width, layer.hidden * (2 if spec.fused_gate else 1))
    block.linear("ffn_down", layer.hidden, width)
    if spec.post_norms:
        block.norms(width, "post_attention_norm", "post_ffw_norm")
    if spec.layer_embedding:
        block.linear("inp_gate", width, spec.layer_embedding)
        block.linear("proj", spec.layer_embedding, width)
        block.norms(width, "post_norm")
    block.add("layer_output_scale.weight", 1, optional=True)


def _list_attention(block: _Listing, width: int, attention: AttentionSpec) -> None:
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    rows = {"attn_q": queries * (2 if attention.gated else 1)}
    # A layer that borrows its keys and values may still carry tensors for them.
    stacked, own_cache = block.has("attn_qkv.weight"), attention.borrows is None
    if stacked or block.has("attn_k.weight") or own_cache:
        rows["attn_k"] = keys
    if stacked or block.has("attn_v.weight") or (own_cache and not attention.keys_as_values):
        rows["attn_v"] = keys
    block.linears("attn_qkv", width, **rows)
    block.linear("attn_output", queries, width)
    if attention.head_norms:
        block.norms(attention.head_size, "attn_q_norm")
        block.add("attn_k_norm.weight", attention.head_size, optional=not own_cache)


def check_tensors(spec: ModelSpec, file: GgufFile) -> None:
    """Refuse a file that lacks a tensor, or holds one in a wrong shape or a type that cannot be run."""
    runnable = set(FAST_TYPES)
    for name, shape in tensor_shapes(spec, file.tensors).items():
        if name not in file.tensors:
            raise ModelError(f"this {spec.architecture} model has no tensor {name!r}; the file is incomplete")
        tensor = file.tensors[name]
        if tuple(tensor.shape) + (1,) * (4 - len(tensor.shape)) != shape + (1,) * (4 - len(shape)):
            raise ModelError(
                f"tensor {name!r} has shape {list(tensor.shape)}, but the model's metadata calls for {list(shape)}"
            )
        if tensor.type.name not in runnable:
            tensor.weights().take(slice(1)).to_floats()  # refuses a type that the general route cannot read
            runnable.add(tensor.type.name)


def unused_tensors(spec: ModelSpec, file: GgufFile) -> list[str]:
    """Those that may change the output. Draft layers do not, nor do scales for rounding activations."""
    used = tensor_shapes(spec, file.tensors)
    drafts = tuple(f"blk.{len(spec.layers) + i}." for i in range(spec.draft_layers))
    return [
        name for name in file.tensors if not (name in used or name.startswith(drafts) or name.endswith(".input_scale"))
    ]
