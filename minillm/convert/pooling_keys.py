"""How a model turns a text into a vector, from the files that sentence-transformers keeps beside the weights."""

from pathlib import Path
from typing import Any

from gguf import PoolingType

from minillm.convert.checkpoint import modules, read_json, read_safetensors
from minillm.errors import ModelError
from minillm.files.gguf import Tensor
from minillm.files.metadata import Metadata

_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_DENSE_NAMES = ("dense_2", "dense_3")


def pooling_keys(folder: Path, name: str) -> dict[str, Any]:
    """GGUF's keys, without their prefix. A model with no pooling step, such as a reranker, has only prompts."""
    steps = modules(folder)
    kinds = [kind for kind, _ in steps]
    if not kinds:
        return {}
    if "message" in (read_json(folder / "sentence_bert_config.json").get("modality_config") or ()):
        raise ModelError(f"{name} reads each text through a chat template (modality_config), which minillm cannot do")
    stated = Metadata(read_json(folder / "config_sentence_transformers.json"))
    named = Metadata(stated.get("prompts") or {})
    prompts = {name: named.text(name, "") for name in named}
    keys: dict[str, Any] = {"default_prompt": prompts.get(stated.text("default_prompt_name", "")) or None}
    keys |= {f"prompts.{name}": prompt for name, prompt in prompts.items()}
    if kinds == ["Transformer"]:
        return keys
    dense = _dense_folders(folder)
    usual = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    if kinds not in (usual, [*usual, "Normalize"]):
        raise ModelError(
            f"{name} has the steps {', '.join(kinds):.200}; minillm runs Transformer, Pooling, two Dense at most, "
            "and Normalize"
        )
    pooling = _settings(folder / steps[1][1])
    keys["pooling_type"] = _pooling_type(pooling, name).value
    keys["default_dimensions"] = stated.integer("truncate_dim", 0) or None
    if any(prompts.values()) and not pooling.flag("include_prompt", True) and keys["pooling_type"] != PoolingType.LAST:
        keys["pooling_skips_prompt"] = True
    for role, place in dense.items():
        settings = _settings(place)
        activation = settings.text("activation_function", "Tanh").rpartition(".")[2]
        if activation not in ("Tanh", "Identity") or settings.get("use_residual"):
            raise ModelError(f"{name} has a Dense step with {activation:.40} or a residual, which minillm cannot run")
        keys |= {f"{role}_feat_{side}": settings.integer(f"{side}_features") for side in ("in", "out")}
        keys[f"{role}_tanh"] = activation == "Tanh"
    return keys


def text_length(folder: Path, context: int) -> int:
    """The most tokens that sentence-transformers gives the model."""
    stated = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    stated = stated or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return int(max(1, min(stated or context, context)))


def dense_tensors(folder: Path) -> dict[str, Tensor]:
    return {
        tensor.name.replace("linear", role): tensor
        for role, place in _dense_folders(folder).items()
        for tensor in read_safetensors(place / "model.safetensors")
    }


def _dense_folders(folder: Path) -> dict[str, Path]:
    return dict(zip(_DENSE_NAMES, (folder / place for kind, place in modules(folder) if kind == "Dense"), strict=False))


def _settings(place: Path) -> Metadata:
    if not (settings := read_json(place / "config.json")):
        raise ModelError(f"{place / 'config.json'} is missing, and modules.json calls for it")
    return Metadata(settings)


def _pooling_type(settings: Metadata, name: str) -> PoolingType:
    """Older files have a flag for each mode, such as `pooling_mode_cls_token`."""
    flagged = [
        key.removeprefix("pooling_mode_") for key in settings if key.startswith("pooling_mode_") and settings[key]
    ]
    modes = settings.get("pooling_mode") or [mode.partition("_token")[0] for mode in flagged] or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise ModelError(f"{name} pools by {mode!r:.80}; minillm takes the mean, the first token or the last")
    return _POOLINGS[mode]
