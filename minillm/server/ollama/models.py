"""How Ollama describes models."""

import hashlib
from contextlib import suppress
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path

from pydantic import AliasChoices, Field

from minillm.errors import ModelError
from minillm.files.gguf import GgufFile, read_gguf
from minillm.hub.contents import quant_in
from minillm.hub.modelfile import read_model
from minillm.runtime.model_file import ModelFile
from minillm.server.bodies import Body
from minillm.server.catalogue import Catalogue
from minillm.server.offers import Offer
from minillm.server.protocol import Answer, Json, Ready
from minillm.text.chat.dialects import call_style, reasoning_style
from minillm.text.infill import infill_prompt

_NEVER = 2**33  # seconds: in the 23rd century, as Ollama says of a model that stays loaded


class NameBody(Body):
    HARMLESS = Body.HARMLESS | {"stream"}  # the whole answer is also a stream's one line

    model: str = Field("", validation_alias=AliasChoices("model", "name"))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, _NEVER), timezone.utc).isoformat().replace("+00:00", "Z")


def tags(catalogue: Catalogue) -> Json:
    return {"models": [_entry(offer) | {"modified_at": timestamp(offer.modified)} for offer in catalogue.offers()]}


def running(catalogue: Catalogue) -> Json:
    entries = []
    for each in catalogue.loaded():
        runtime = each.service.runtime
        memory = {"size": each.size, "size_vram": each.size * (runtime.backend.name == "vulkan")}
        lifetime = {"expires_at": timestamp(each.expires), "context_length": runtime.context}
        entries.append(_entry(each.offer) | memory | lifetime)
    return {"models": entries}


def _entry(offer: Offer) -> Json:
    # Clients take the digest only as an identity, and hashing gigabytes would take seconds.
    digest = hashlib.sha256(ascii((offer.name, offer.size, offer.modified)).encode()).hexdigest()
    return {"name": offer.name, "model": offer.name, "size": offer.size, "digest": digest, "details": _details(offer)}


def _details(offer: Offer) -> Json:
    family, parameters, commonest = _facts(offer.file, offer.modified)
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.2f}M"
    quant = offer.quant or quant_in(offer.file.name if offer.file else "") or commonest
    kind = {"parent_model": "", "format": "gguf", "family": family, "families": [family]}
    return kind | {"parameter_size": size if parameters else "", "quantization_level": quant}


@lru_cache(256)
def _facts(path: Path | None, modified: float) -> tuple[str, int, str]:
    """Its family, its parameters and its last matrix's type. Nothing, of a file that is absent or damaged."""
    with suppress(ModelError, OSError):
        if path and (file := read_gguf(path)).tensors:
            matrices = [tensor.type.name for tensor in file.tensors.values() if len(tensor.shape) > 1]
            return file.metadata.text("general.architecture", ""), _parameters(file), "".join(matrices[-1:])
    return "", 0, ""


def _parameters(file: GgufFile) -> int:
    return sum(tensor.size for tensor in file.tensors.values())


def pull(catalogue: Catalogue, body: NameBody) -> Answer:
    """Programs pull their model before they use it. One that is here needs no download, and no other gets one."""
    catalogue.find(body.model, strictly=True)
    return Ready({"status": "success"})


def show(catalogue: Catalogue, body: NameBody) -> Answer:
    offer = catalogue.find(body.model, "generation")
    gguf = read_model(path := offer.path())[0]
    file, offer = ModelFile(gguf, None, None, "f16"), offer._replace(file=path)
    if file.problems:
        raise file.problems[0]
    template = file.chat_template or ""
    can = {"completion": file.spec.causal, "embedding": file.purpose == "embedding", "insert": False}
    can["tools"] = bool(call_style(file.tool_template or template))
    can["thinking"] = bool(reasoning_style(template).opening)
    with suppress(ValueError):
        can["insert"] = bool(infill_prompt(file.tokenizer, gguf.metadata, "", ""))
    if projector := catalogue.projector(path):
        from minillm.arch.vision import read_projector

        with suppress(ModelError, OSError):
            can["vision"] = bool(read_projector(read_gguf(projector), file.spec))
    plain = ((key, value) for key, value in gguf.metadata.items() if isinstance(value, str | int | float))
    facts = {key: value for key, value in plain if "chat_template" not in key and value == value}
    return Ready(
        {"modelfile": "", "parameters": "", "template": template, "modified_at": timestamp(offer.modified)}
        | {"details": _details(offer), "model_info": facts | {"general.parameter_count": _parameters(gguf)}}
        | {"capabilities": [name for name, able in can.items() if able]}
    )
