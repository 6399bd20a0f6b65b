"""Which models a folder or a repository holds, judged by its files' names."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from pathlib import Path, PurePosixPath

from minillm.convert.checkpoint import TEMPLATES, module_files, weight_files
from minillm.errors import ModelError
from minillm.files.gguf import shard_names

DEFAULT_QUANTS = ("Q4_K_M", "Q4_0", "Q8_0")  # in order of preference
_TOKENIZERS = ("tokenizer.model", "tokenizer.json", "vocab.txt")
_SETTINGS = """config.json generation_config.json tokenizer_config.json special_tokens_map.json added_tokens.json
    chat_template.jinja chat_template.json model.safetensors.index.json
    modules.json sentence_bert_config.json config_sentence_transformers.json"""
TEMPLATE_FILES = (f"{TEMPLATES}/tool_use.jinja", f"{TEMPLATES}/rag.jinja")  # the names that have a meaning
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
PROJECTOR_PREFIX = "mmproj-"  # before the model's name, as llama.cpp's converter writes it
SETTINGS_FILES = (*_SETTINGS.split(), *PROCESSOR_FILES, *TEMPLATE_FILES, *_TOKENIZERS)
_NOT_MODELS = re.compile(r"mmproj|imatrix\.gguf$|(^|/)(imatrix|\.|(mtp|eagle3|dflash|dspark)[-_./])", re.IGNORECASE)
# A draft for speculation if other models lie beside it. Whole models that keep their draft layers have MTP in capitals.
_MAYBE_DRAFT = re.compile(r"[-_.](mtp|(?i:eagle3|dflash|dspark))[-_.]")
_QUANT = re.compile(r"(?i)(?<![a-z0-9])(UD-)?([IT]?Q\d|B?FP?\d\d|[MN][XV]FP4)\w*(?=[-./])")


def gguf_models(files: Collection[str], wanted: str | None) -> list[str]:
    """The first file of each model. One that is wanted by its whole name is never taken for a draft."""
    firsts = sorted({shard_names(name)[0] for name in files if name.lower().endswith(".gguf")})
    models = [name for name in firsts if name == wanted or not _NOT_MODELS.search(name)]
    return [name for name in models if name == wanted or not _MAYBE_DRAFT.search(name)] or models


def head_files(files: Collection[str], model: str) -> list[str]:
    """Those that may be a model's prediction head, in its folder or above, with the most like it in name first."""
    own = PurePosixPath(model)
    paths = [PurePosixPath(name) for name in sorted(files) if "mtp-" in name and name.endswith(".gguf")]
    heads = [path for path in paths if "mtp-" in path.name and path != own and path.parent in own.parents]
    return [str(path) for path in sorted(heads, key=lambda path: -SequenceMatcher(None, path.name, own.name).ratio())]


def repository_top(model: Path) -> Path:
    """In a download, a model may have a folder to itself."""
    return next((folder for folder in model.parents if folder.parent.name == "snapshots"), model.parent)


def heads_beside(model: Path) -> list[Path]:
    top = repository_top(model)
    files = {path.relative_to(top).as_posix() for folder in (top, model.parent) for path in folder.glob("*mtp-*")}
    return [top / name for name in head_files(files, model.relative_to(top).as_posix())]


def whole_models(snapshot: Path, wanted: str | None) -> list[str]:
    models = gguf_models([path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")], wanted)
    return [model for model in models if all((snapshot / name).exists() for name in shard_names(model))]


def is_whole_checkpoint(snapshot: Path) -> bool:
    """Weights are downloaded last, so with them the folder is complete."""
    needed = [snapshot / "config.json", *weight_files(snapshot), *(snapshot / name for name in module_files(snapshot))]
    return any((snapshot / name).exists() for name in _TOKENIZERS) and all(path.exists() for path in needed)


def quant_in(file: str) -> str | None:
    return next((found[0].upper() for found in reversed([*_QUANT.finditer(file)])), None)


def matching(models: list[str], quant: str) -> list[str]:
    """Q4_0 is not Q4_0_4_4, nor F16 BF16. Where several names hold the quant, one that ends with it is meant."""
    word = rf"(?i)(?<![a-z0-9]){re.escape(quant)}"
    for pattern in (rf"(?i)^{re.escape(quant)}$", rf"{word}(-\d+-of-\d+)?\.gguf$", rf"{word}([-./]|$)"):
        if matches := [model for model in models if re.search(pattern, model)]:
            return matches
    return []


def choose(models: list[str], quant: str | None, source: str) -> str:
    if not models:
        raise ModelError(f"{source} holds neither a GGUF model nor safetensors weights with a config.json")
    preferred = (found for wanted in ([quant] if quant else DEFAULT_QUANTS) if (found := matching(models, wanted)))
    matches = next(preferred, [] if quant else models)
    if len(matches) == 1:
        return matches[0]
    problem = "several models that fit" if matches else f"no {quant} model"
    listed = matches or models
    choices = ", ".join(listed[:30]) + (", ..." if listed[30:] else "")
    raise ModelError(f"{source} has {problem}; add :QUANT or :FILE to choose among {choices}")
