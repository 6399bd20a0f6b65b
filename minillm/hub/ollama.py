"""Finds the models that Ollama has pulled. Nothing here writes, and nothing in its files is trusted.

A model is a JSON manifest at manifests/HOST/NAMESPACE/MODEL/TAG, whose layers name files in blobs/ by their digests.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from minillm.text.files import decode

SCHEME = "ollama://"
_SERVICE_FOLDER = "/usr/share/ollama/.ollama/models"  # where Linux's installer has the service keep them
_LAYER = "application/vnd.ollama.image."
_MAX_TEXT_BYTES = 1 << 22

if TYPE_CHECKING:
    _NativePath = Path
else:
    _NativePath = type(Path())  # Path itself cannot be subclassed before Python 3.12


class Manifest(NamedTuple):
    name: str  # as `ollama list` shows it
    quant: str
    layers: dict[str, list[Path]]  # by kind: model, projector, adapter, template, system, params, messages
    has_renderer: bool  # its prompts are written by Ollama's own code, and not by a template

    @property
    def weights(self) -> "WeightsPath":
        path = WeightsPath(self.layers["model"][0])
        path.manifest = self
        return path


class WeightsPath(_NativePath):
    """A GGUF file's path that remembers which model was named, since models that differ in other layers share it."""

    manifest: Manifest | None = None


def manifests() -> Iterator[Manifest]:
    """Those with one GGUF file that is present. Cloud models have none."""
    chosen = os.environ.get("OLLAMA_MODELS")
    for folder in [chosen] if chosen else [os.path.expanduser("~/.ollama/models"), _SERVICE_FOLDER]:
        paths = []
        with suppress(OSError):
            paths = sorted(Path(folder).glob("manifests/*/*/*/*"))
        for path in paths:
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                yield _read_manifest(Path(folder).absolute(), path)


def _read_manifest(folder: Path, path: Path) -> Manifest:
    def blob(layer: Any) -> Path:
        if not re.fullmatch("sha256[:-][0-9a-fA-F]{64}", layer["digest"]):  # or it could name any file
            raise ValueError
        return folder / "blobs" / layer["digest"].replace(":", "-")

    manifest, layers = json.loads(read_text(path)), dict[str, list[Path]]()
    for layer in manifest["layers"]:
        kind = str(layer["mediaType"]).removeprefix(_LAYER)
        layers.setdefault("template" if kind == "prompt" else kind, []).append(blob(layer))  # its older name
    [weights] = layers["model"]
    if not (weights.is_file() and all(re.fullmatch(r"\w[\w.:-]*", part, re.ASCII) for part in path.parts[-4:])):
        raise ValueError
    config, quant = {}, ""
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = {**json.loads(read_text(blob(manifest["config"])))}
        [quant] = re.findall(r"\A\w{1,16}\Z", config["file_type"], re.ASCII)
    name = re.sub(r"^registry\.ollama\.ai/(library/)?", "", "/".join(path.parts[-4:-1]))
    return Manifest(f"{name}:{path.name}", quant, layers, bool(config.get("renderer")))


def read_text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > _MAX_TEXT_BYTES:
        raise ValueError(f"{path} is missing, or larger than {_MAX_TEXT_BYTES >> 20} MiB")
    return "".join(decode([path.read_bytes()], str(path)))
