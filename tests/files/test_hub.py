"""Runs the real hub client against a stand-in hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from minillm.convert.model import convert
from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.hub.sources import locate, locate_adapter, resolve
from tests.files.samples import checkpoint, checkpoint_weights

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        name = path.partition("/resolve/main/")[2]
        hub.requests.append(path)
        if hub.refusal or "/user/repo" not in path:
            status, code = hub.refusal or (404, "RepoNotFound")
            self.answer(status, b"{}", {"X-Error-Code": code})
        elif name in hub.files:
            data = hub.files[name]
            self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'})
        else:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
            self.answer(200, json.dumps({"id": "user/repo", "sha": COMMIT, "siblings": siblings}).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if self.server.dropping and "ETag" in headers else body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.refusal, self.dropping = {}, [], None, False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def offer(self, *names):
        self.files |= {name: name.encode() for name in names}

    def offer_folder(self, folder):
        self.files |= {path.name: path.read_bytes() for path in folder.iterdir()}

    @property
    def fetched(self):
        return {path.partition("/resolve/main/")[2] for path in self.requests} - {""}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = Hub()
    endpoint, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "hub")
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint),
        "HF_HUB_CACHE": cache,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    variables = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": cache, "MINILLM_CACHE": str(tmp_path / "cache")}
    for name, value in (variables | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    look_up = socket.getaddrinfo

    def only_the_stand_in(host, port, *rest, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"a request went to {host}:{port}")
        return look_up(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    yield server
    server.stop()


QUANTS = [
    "m-BF16.gguf",
    "m.f16.gguf",
    "m-Q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-Q4_K_M.gguf",
    "m-IQ4_XS.gguf",
    "m-UD-Q4_K_XL.gguf",
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("user/repo", "m-Q4_K_M.gguf"),
        ("user/repo:latest", "m-Q4_K_M.gguf"),
        ("hf.co/user/repo:q4_0", "m-Q4_0.gguf"),
        ("https://huggingface.co/user/repo:F16", "m.f16.gguf"),
        ("user/repo:UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("user/repo:m-IQ4_XS.gguf", "m-IQ4_XS.gguf"),
        ("https://huggingface.co/user/repo/blob/main/m-IQ4_XS.gguf", "m-IQ4_XS.gguf"),
        ("https://huggingface.co/user/repo/resolve/main/m-IQ4_XS.gguf?download=true", "m-IQ4_XS.gguf"),
    ],
)
def test_only_the_named_quant_is_fetched_and_only_once(hub, name, expected):
    hub.offer(*QUANTS, "imatrix.gguf", "README.md")
    assert resolve(name).read_text() == expected
    assert hub.fetched == {expected}
    hub.requests.clear()
    assert resolve(name).read_text() == expected
    assert not hub.requests


def test_a_repository_without_the_default_quant_is_remembered(hub):
    hub.offer("m-f16.gguf", "m-q8_0.gguf")
    assert resolve("user/repo").name == "m-q8_0.gguf"
    hub.requests.clear()
    assert resolve("user/repo").name == "m-q8_0.gguf"
    assert not hub.requests


def test_another_cached_quant_stands_in_only_when_the_hub_is_away(hub):
    hub.offer(*QUANTS)
    resolve("user/repo:Q4_0")
    hub.refusal = (503, "")
    assert resolve("user/repo").name == "m-Q4_0.gguf"
    with pytest.raises(ModelError, match="HTTP status 503"):
        resolve("user/repo:F16")
    hub.refusal = None
    assert resolve("user/repo").name == "m-Q4_K_M.gguf"


def cache_file(tmp_path, commit, name, main=False):
    """As another program leaves it in the shared cache."""
    folder = tmp_path / "hub" / "models--user--repo"
    path = folder / "snapshots" / commit / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(name)
    if main:
        (folder / "refs").mkdir(exist_ok=True)
        (folder / "refs" / "main").write_text(commit)
    return path


DRAFTS = ["mtp-m", "eagle3-m", "dflash-m", "dspark-m", "MTP/m"]


@pytest.mark.parametrize("draft", [*DRAFTS, "m-mtp", "m-DFlash"])
def test_a_draft_is_not_taken_for_the_model(hub, draft):
    hub.offer("m-Q8_0.gguf", f"{draft}-Q8_0.gguf", f"{draft}-Q4_K_M.gguf")
    assert resolve("user/repo").name == resolve("user/repo:q8_0").name == "m-Q8_0.gguf"
    with pytest.raises(ModelError, match="no Q4_K_M model"):
        resolve("user/repo:Q4_K_M")
    assert hub.fetched == {"m-Q8_0.gguf"}
    assert resolve(f"user/repo:{draft}-Q4_K_M.gguf").read_text() == f"{draft}-Q4_K_M.gguf"
    assert resolve(resolve("user/repo").parent).name == "m-Q8_0.gguf"


@pytest.mark.parametrize("draft", DRAFTS)
def test_a_cached_draft_does_not_stand_for_the_model(hub, tmp_path, draft):
    hub.offer("m-Q4_K_M.gguf")
    cache_file(tmp_path, COMMIT, f"{draft}-Q4_K_M.gguf", main=True)
    assert resolve("user/repo").read_text() == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("names", [["m-MTP-Q4_K_M.gguf", "m-Q8_0.gguf"], ["m-mtp-Q4_K_M.gguf", "m-mtp-Q8_0.gguf"]])
def test_a_model_that_keeps_its_draft_layers_is_a_model(hub, names):
    hub.offer(*names)
    assert resolve("user/repo").name == names[0]


@pytest.mark.parametrize("main", "bc")
def test_the_revision_that_main_names_is_loaded(hub, tmp_path, main):
    paths = {letter: cache_file(tmp_path, letter * 40, "m-Q4_K_M.gguf", letter == main) for letter in "bc"}
    assert resolve("user/repo") == resolve("user/repo:q4_k_m") == paths[main]
    assert not hub.requests


def test_another_revision_runs_only_by_its_path(hub, tmp_path):
    hub.offer(*QUANTS)
    old = cache_file(tmp_path, "b" * 40, "m-Q4_0.gguf")
    cache_file(tmp_path, COMMIT, "README.md", main=True)
    hub.refusal = (503, "")
    with pytest.raises(ModelError, match="revision bbbbbbb of user/repo, which is not main") as error:
        resolve("user/repo:Q4_0")
    assert resolve(str(error.value).partition("give its path: ")[2]) == old
    hub.refusal = None
    assert resolve("user/repo:Q4_0").parent.name == COMMIT


def test_every_shard_is_fetched(hub):
    shards = [f"Q8_0/m-Q8_0-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    hub.offer(*shards[:2])
    with pytest.raises(ModelError, match=f"lacks {shards[2]}"):
        resolve("user/repo:q8_0")
    hub.offer(*shards)
    first = resolve("user/repo:q8_0")
    last = first.parent.parent / shards[2]
    assert first.read_text() == shards[0] and hub.fetched == set(shards)
    last.unlink()
    assert resolve("user/repo:q8_0") == first and last.read_text() == shards[2]


def test_safetensors_are_converted_once_and_then_work_offline(hub, tmp_path):
    hub.offer_folder(checkpoint(tmp_path / "source", shards=2))
    hub.offer("pytorch_model.bin", "consolidated.safetensors")
    path = resolve("user/repo")
    assert hub.fetched == {file.name for file in (tmp_path / "source").iterdir()}
    assert read_gguf(path).tensors["blk.0.attn_q.weight"].type.name == "Q8_0"
    written = path.stat().st_mtime_ns
    assert resolve("user/repo:latest") == path
    hub.stop()
    assert resolve("user/repo").stat().st_mtime_ns == written
    assert read_gguf(resolve("user/repo:q4_1")).tensors["blk.0.attn_q.weight"].type.name == "Q4_1"

    script = "import sys; from minillm.hub.sources import locate, resolve; resolve('user/repo'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"gguf", "huggingface_hub.hf_api", "huggingface_hub.file_download", "ssl"} & set(imported)


@pytest.mark.parametrize(
    ("model_type", "name", "message"),
    [("t5", "user/repo", "'t5' model"), ("llama", "user/repo:Q2_K", "not Q2_K")],
)
def test_what_cannot_be_converted_is_not_fetched(hub, tmp_path, model_type, name, message):
    hub.offer_folder(checkpoint(tmp_path / "source", model_type=model_type))
    with pytest.raises(ModelError, match=message):
        resolve(name)
    assert hub.fetched <= {"config.json"}


def test_the_hubs_refusals_are_explained(hub, monkeypatch):
    hub.offer("README.md")
    with pytest.raises(ModelError, match="neither a GGUF model nor safetensors"):
        resolve("user/repo")
    hub.offer(*QUANTS)
    with pytest.raises(ModelError, match=r"no Q4_K model.*m-Q4_K_M\.gguf"):
        resolve("user/repo:Q4_K")
    with pytest.raises(ModelError, match="no safetensors weights to convert"):
        locate("user/repo", "safetensors")
    with pytest.raises(ModelError, match="neither a local path nor a repository"):
        resolve("user/other")
    hub.refusal = (403, "GatedRepo")
    with pytest.raises(ModelError, match="is gated"):
        resolve("user/repo")
    hub.stop()
    with pytest.raises(ModelError, match=r"cannot download user/repo from http://127\.0\.0\.1:\d+: .{,99}refused"):
        resolve("user/repo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        resolve("user/repo")


def test_a_full_disk_is_found_before_the_download(hub, monkeypatch):
    hub.offer(*QUANTS)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3))
    with pytest.raises(ModelError, match="too full"):
        resolve("user/repo")
    assert not hub.fetched


def test_a_dropped_download_leaves_no_model_behind(hub, monkeypatch):
    hub.offer(*QUANTS)
    hub.dropping = True
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    with pytest.raises(ModelError, match="cannot download"):
        resolve("user/repo")
    hub.dropping = False
    assert resolve("user/repo").read_text() == "m-Q4_K_M.gguf"


def test_a_peft_adapter_is_fetched_alone_and_only_once(hub):
    hub.offer("adapter_model.safetensors", "merged-Q4_K_M.gguf", "optimizer.pt")
    hub.files["adapter_config.json"] = json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}).encode()
    folder = locate_adapter("user/repo")
    assert (
        hub.fetched == {path.name for path in folder.iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
    )
    hub.requests.clear()
    assert locate_adapter("user/repo:latest") == locate_adapter(folder / "adapter_model.safetensors") == folder
    assert not hub.requests
    del hub.files["merged-Q4_K_M.gguf"]
    for name in ("user/repo", folder):
        with pytest.raises(ModelError, match="is a LoRA adapter; run its base model"):
            resolve(name)


def test_a_gguf_adapter_is_chosen_as_a_model_is_and_a_model_is_no_adapter(hub, tmp_path):
    hub.offer_folder(checkpoint(tmp_path / "source"))
    for name in ("user/repo", tmp_path / "source"):
        with pytest.raises(ModelError, match="neither a GGUF adapter nor"):
            locate_adapter(name)
    assert not hub.fetched
    hub.offer("lora-f16.gguf", "lora-q8_0.gguf")
    assert [locate_adapter(name).name for name in ("user/repo", "user/repo:F16")] == ["lora-q8_0.gguf", "lora-f16.gguf"]


def test_two_first_runs_at_once_convert_once(hub, tmp_path):
    hub.offer_folder(checkpoint(tmp_path / "source"))
    with ThreadPoolExecutor(2) as pool, mock.patch("minillm.convert.model.convert", wraps=convert) as converting:
        assert [len(file.tensors) for file in pool.map(lambda _: read_gguf(resolve("user/repo")), range(2))] == [21, 21]
    assert converting.call_count == 1


@pytest.mark.parametrize("name", ["", "absent", "models/absent.gguf", "./a/b", "a/b/c"])
def test_a_mistyped_path_never_reaches_the_hub(hub, name):
    with pytest.raises(ModelError, match=r"does not exist|is empty"):
        resolve(name)
    assert not hub.requests


def test_a_folder_of_gguf_files(tmp_path):
    for name in ("mmproj-f16.gguf", "._m-f16.gguf", "m-f16.gguf"):
        (tmp_path / name).touch()
    assert resolve(tmp_path) == resolve(tmp_path / "m-f16.gguf") == tmp_path / "m-f16.gguf"
    assert resolve(f"{tmp_path}:LATEST") == tmp_path / "m-f16.gguf"
    (tmp_path / "m-Q5_K_M.gguf").touch()
    with pytest.raises(ModelError, match="several models"):
        resolve(tmp_path)
    assert resolve(f"{tmp_path}:q5_k_m").name == "m-Q5_K_M.gguf"


def test_a_changed_folder_or_a_damaged_cache_is_converted_again(tmp_path):
    folder = checkpoint(tmp_path / "source")
    path = resolve(folder)
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    assert resolve(folder / "model.safetensors").read_bytes() == whole
    checkpoint(folder, checkpoint_weights(tied=True))
    assert "output.weight" not in read_gguf(resolve(folder)).tensors
    assert list(path.parent.glob("*.gguf")) == [path]


def test_an_unwritable_cache_costs_only_a_conversion(tmp_path):
    with open(os.environ["MINILLM_CACHE"], "w"), pytest.warns(UserWarning, match="cannot keep"):
        assert len(read_gguf(resolve(checkpoint(tmp_path / "source"))).tensors) == 21
