"""Reads the models that Ollama has pulled. Nothing here writes, and nothing in its files is trusted.

A model is a JSON manifest at manifests/HOST/NAMESPACE/MODEL/TAG, whose layers name files in blobs/ by their digests.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

SCHEME = "ollama://"
_SERVICE_FOLDER = "/usr/share/ollama/.ollama/models"  # where Linux's installer has the service keep them
_LAYER = "application/vnd.ollama.image."
_MAX_JSON_BYTES = 1 << 20


class Manifest(NamedTuple):
    name: str  # as `ollama list` shows it
    quant: str
    weights: Path
    adapters: list[Path]


def manifests() -> Iterator[Manifest]:
    """Those with one GGUF file that is present. Cloud models have none."""
    chosen = os.environ.get("OLLAMA_MODELS")
    for folder in [chosen] if chosen else [os.path.expanduser("~/.ollama/models"), _SERVICE_FOLDER]:
        paths = []
        with suppress(OSError):
            paths = sorted(Path(folder).glob("manifests/*/*/*/*"))
        for path in paths:
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                yield _read_manifest(Path(folder), path)


def _read_manifest(folder: Path, path: Path) -> Manifest:
    def blob(layer: Any) -> Path:
        if not re.fullmatch("sha256[:-][0-9a-fA-F]{64}", layer["digest"]):  # or it could name any file
            raise ValueError
        return folder / "blobs" / layer["digest"].replace(":", "-")

    def blobs(kind: str) -> list[Path]:
        return [blob(layer) for layer in manifest["layers"] if layer["mediaType"] == _LAYER + kind]

    manifest, quant = _read_json(path), ""
    [weights] = blobs("model")
    if not (weights.is_file() and all(re.fullmatch(r"\w[\w.:-]*", part, re.ASCII) for part in path.parts[-4:])):
        raise ValueError
    with suppress(OSError, ValueError, LookupError, TypeError):
        [quant] = re.findall(r"\A\w{1,16}\Z", _read_json(blob(manifest["config"]))["file_type"], re.ASCII)
    name = re.sub(r"^registry\.ollama\.ai/(library/)?", "", "/".join(path.parts[-4:-1]))
    return Manifest(f"{name}:{path.name}", quant, weights, blobs("adapter"))


def _read_json(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError
    return json.loads(path.read_bytes())
