"""What an Ollama model has beside its weights: the layers that its Modelfile made."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template
from typing import Any

from minillm.errors import ModelError
from minillm.files.gguf import GgufFile, read_gguf
from minillm.files.metadata import Metadata
from minillm.hub.ollama import Manifest, WeightsPath, read_text

_TEMPLATE_KEY = "tokenizer.chat_template"
# The parameters that are minillm's options too. The rest say how to load the model, or Ollama ignores them as well.
_OPTIONS = ["seed", "temperature", "top_k", "top_p", "min_p"]
_OPTIONS += ["repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty"]

# The chat formats in which every turn has one shape: what stands before its role, after that, and after its text.
_TURNS = (
    ("<|im_start|>", "\n", "<|im_end|>\n"),  # ChatML
    ("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"),  # Llama 3
    ("<|", "|>\n", "<|end|>\n"),  # Phi-3
    ("<|", "|>\n", "</s>\n"),  # Zephyr
)
_JINJA = Template(
    "{% for message in messages %}{{ $opening + message.role + $middle + message.content + $closing }}{% endfor %}"
    "{% if add_generation_prompt %}{{ $opening + 'assistant' + $middle }}{% endif %}"
)
_ROLE = r"(?:system|user|assistant)"
_LONGEST_SIMPLE_TEMPLATE = 1024
_GO_ACTION = re.compile(r"\{\{([^{}]*)\}\}")
_GO_STEPS = re.compile(r"(?:if|else if) \.(?:System|Prompt|Response)|range \.Messages|else|end")
_GO_VALUES = {".Role": "user", ".System": "\0", ".Prompt": "\0", ".Response": "\0", ".Content": "\0"}
_NO_CHAT = (
    "the model's only chat template is Ollama's own, which minillm cannot run; "
    "give a Jinja one with --chat-template-file, or complete plain text with --raw"
)


@dataclass(frozen=True)
class Modelfile:
    """It is empty for a model that is not Ollama's."""

    system: str = ""
    messages: Sequence[Mapping[str, str]] = ()  # that open every conversation
    options: Mapping[str, Any] = field(default_factory=dict)
    stop: Sequence[str] = ()
    context: int | None = None
    adapters: Sequence[Path] = ()
    chat_problem: str = ""


def read_model(path: Path) -> tuple[GgufFile, Modelfile]:
    """The file that `resolve` found. If it has no chat template, it is given one that does what Ollama's does."""
    gguf = read_gguf(path)
    if not (isinstance(path, WeightsPath) and (manifest := path.manifest)):
        return gguf, Modelfile()
    try:
        modelfile, go_template = _read_layers(manifest, gguf.metadata), _layer(manifest, "template", "{{ .Prompt }}")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ModelError(f"Ollama's {manifest.name} has a damaged layer ({error}); pull or create it again") from None
    is_base_model = _outline(go_template) == "\0" and not (modelfile.system or modelfile.messages)
    if gguf.metadata.get(_TEMPLATE_KEY) or (is_base_model and not manifest.has_renderer):
        return gguf, modelfile
    if not (template := _as_jinja(go_template)):
        modelfile = replace(modelfile, chat_problem=_NO_CHAT)
        template = f"{{{{ raise_exception({_NO_CHAT!r}) }}}}"  # with none at all, a question would run as raw text
    return replace(gguf, metadata=Metadata(gguf.metadata | {_TEMPLATE_KEY: template})), modelfile


def _layer(manifest: Manifest, kind: str, default: str) -> str:
    return read_text(manifest.layers[kind][-1]) if kind in manifest.layers else default


def _read_layers(manifest: Manifest, metadata: Metadata) -> Modelfile:
    parameters = json.loads(_layer(manifest, "params", "null")) or {}
    if parameters.get("typical_p", 1) < 1:
        raise ModelError(
            f"Ollama's {manifest.name} samples with typical_p, which minillm lacks; "
            "remove that parameter with `ollama create`"
        )
    options = {name: parameters[name] for name in _OPTIONS if name in parameters}
    if parameters.get("num_predict", -1) > 0:
        options["max_tokens"] = parameters["num_predict"]
    trained = metadata.integer(f"{metadata.text('general.architecture')}.context_length", 0)
    context = int(min(parameters.get("num_ctx", 0), trained))
    stop, stated = parameters.get("stop") or [], json.loads(_layer(manifest, "messages", "null")) or []
    messages = [{"role": each["role"].lower(), "content": each.get("content", "")} for each in stated]
    texts = [*stop, *(each["content"] for each in messages)]
    if not (isinstance(stop, list) and all(isinstance(text, str) for text in texts)):
        raise TypeError("a stop string or a message is not text")
    return Modelfile(
        _layer(manifest, "system", ""),
        messages,
        options,
        [text for text in stop if text],
        context if context > 0 else None,
        manifest.layers.get("adapter", ()),
    )


def _outline(go_template: str) -> str:
    """What it writes, without white space and with NUL for each text. An action that does more than that stays."""
    parts = _GO_ACTION.split(go_template) if len(go_template) <= _LONGEST_SIMPLE_TEMPLATE else ["{{}}"]
    actions = (action.strip("- ") for action in parts[1::2])
    parts[1::2] = ["" if _GO_STEPS.fullmatch(action) else _GO_VALUES.get(action, "{{}}") for action in actions]
    return "".join("".join(parts).split())


def _as_jinja(go_template: str) -> str | None:
    """Only a template that writes the turns of a known format, and not a word more, is recognised."""
    for turn in _TURNS:
        opening, middle, closing = (re.escape(text.strip()) for text in turn)
        turns = f"(?:{opening}{_ROLE}{middle}\0{closing})+{opening}assistant{middle}(?:\0(?:{closing})?)?"
        if re.fullmatch(turns, _outline(go_template)):
            return _JINJA.substitute(opening=repr(turn[0]), middle=repr(turn[1]), closing=repr(turn[2]))
    return None
