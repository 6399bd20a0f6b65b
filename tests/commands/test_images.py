"""Images and PDFs at the command line, and in the conversations that it saves."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import xxhash

import minillm
from minillm.commands.chat import Chat
from minillm.commands.conversation import Conversation, Setup, read
from minillm.commands.conversation_store import stored_paths
from minillm.images.messages import pictures_of
from minillm.images.picture import Picture
from minillm.runtime.settings import Settings
from tests.commands.test_prompts import piped
from tests.images.samples import DRAWING, lines, noise, pdf, saved
from tests.images.seeing import about, record_tiles, seeing_model
from tests.models import tiny_model
from tests.projectors import write_projector
from tests.talk import runtime_of
from tests.test_prompt_cache import prompts  # noqa: F401

CAT, DOG = saved(noise(seed=1)), saved(noise(seed=2), "JPEG")
FLAGS = "--backend", "cpu", "-t", 1, "-n", 6, "--temp", 0
FENCE = "```"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("blind"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {"cat.png": CAT, "dog": DOG, "a.txt": b"one", "scan.pdf": pdf(DRAWING), "blank.pdf": pdf("")}
    contents |= {"text.pdf": pdf(lines("One"), "", lines("Three")), "mixed.pdf": pdf(lines("One"), DRAWING)}
    for name, data in (contents | {"a.gz": gzip.compress(b"a"), "cut.png": CAT[:-40]}).items():
        Path(name).write_bytes(data)


@pytest.fixture
def expected(model):
    """The answer in Python."""
    with minillm.load(model, backend="cpu", threads=1) as loaded:
        yield lambda messages: loaded.chat(messages, temperature=0, max_tokens=6).message()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cat.png dog", "<image><image>Why?"),
        ("a.txt cat.png", f"a.txt:\n{FENCE}\none\n{FENCE}<image>Why?"),
        ("text.pdf", f"text.pdf, page 1:\n{FENCE}\nOne\n{FENCE}\n\ntext.pdf, page 3:\n{FENCE}\nThree\n{FENCE}\n\nWhy?"),
        ("mixed.pdf", f"mixed.pdf, page 1:\n{FENCE}\nOne\n{FENCE}\n\nmixed.pdf, page 2:\n<image>Why?"),
        ("scan.pdf", "<image>Why?"),
    ],
)
def test_files_go_in_order_before_the_question(command, model, names, message):
    files = [part for name in names.split() for part in ("-f", name)]
    assert f"user\n{message}<|im_end|>" in command("run", model, *files, "Why?", "--print-prompt", *FLAGS).out


def test_an_image_or_a_pdf_may_be_piped(command, model, expected):
    with piped(CAT):
        assert command("run", model, "what is it", *FLAGS).out.strip() == expected(about(CAT))["content"].strip()
    with piped(pdf(lines("One"))):
        assert f"Page 1:\n{FENCE}\nOne\n" in command("run", model, "--print-prompt", *FLAGS).out


@pytest.mark.parametrize(
    ("sees", "arguments", "message"),
    [
        (False, "-f cat.png", "cat.png needs a model that sees images, and llama-F32.gguf has no projector"),
        (False, "-f mixed.pdf", "page 2 of mixed.pdf has no text, and so needs a model that sees images"),
        (True, "-f a.gz", "a.gz is a file in GZ format; give UTF-8 text, a PDF or an image"),
        (True, "-f blank.pdf", "blank.pdf is empty"),
        (True, "-f cut.png", "cut.png is a damaged image"),
        (True, "-f cat.png --raw", "cat.png needs a chat template"),
        (True, "-f scan.pdf -c 8", "scan.pdf does not fit in a context of 8 tokens"),
    ],
)
def test_refusals_name_the_file(command, model, blind, sees, arguments, message):
    assert message in command("run", model if sees else blind, *arguments.split(), "Why?", *FLAGS, status=1).err


def test_a_conversation_keeps_its_images_and_its_projector(command, model, expected, monkeypatch):
    Path("model.gguf").write_bytes(model.read_bytes())
    Path("eyes").write_bytes(model.with_name(f"mmproj-{model.name}").read_bytes())
    follow_up = [*about(CAT, DOG), expected(about(CAT, DOG)), {"role": "user", "content": "and why"}]
    answer = expected(follow_up)["content"]
    command("run", "model.gguf", "--mmproj", "eyes", "-f", "cat.png", "-f", "dog", "what is it", *FLAGS)
    Path("cat.png").unlink()
    tiles = record_tiles(monkeypatch)
    assert command("run", "--continue", "and why", *FLAGS).out.strip() == answer.strip() and not tiles
    [path] = stored_paths()
    stored = json.loads(path.read_bytes())
    assert stored["version"] == 2 and stored["messages"][0]["content"][1]["image_url"]["url"][:16] == "data:image/jpeg;"
    monkeypatch.setattr("minillm.commands.conversation._LONGEST", 100)
    assert [picture.data for picture in pictures_of(read(path)[0].turns[0]["content"])] == [CAT, DOG]
    assert "[image] [image] what is it" in command("conversations").out


def test_read_save_and_load(model, blind, expected, capsys):
    def talk(path, *lines):
        with minillm.load(path, backend="cpu", threads=1) as loaded:
            settings = Settings(max_tokens=6, temperature=0)
            chat = Chat(runtime_of(loaded), Setup("tiny"), Conversation(), None, settings, None, quiet=True)
            for line in lines:
                chat.handle(line)
        return chat.conversation.turns, capsys.readouterr().err

    turns, _ = talk(model, "/read cat.png", "/read dog", "/undo", "what is it", "/save kept.json")
    assert turns[1] == expected(about(CAT)) and talk(model, "/load kept.json", "/retry")[0][1] == turns[1]
    turns, notes = talk(blind, "/read cat.png", "hi", "/save plain.json")
    assert "cat.png needs a model" in notes and turns[0]["content"] == "hi"
    assert json.loads(Path("plain.json").read_bytes())["version"] == 1
    Path("other.json").write_text(json.dumps(about("cat.png")))
    assert "image 1 of message 1 of other.json is a URL or a path" in talk(model, "/load other.json")[1]


def test_a_batch_takes_paths_and_a_requests_own_bytes(command, model, expected):
    large = CAT + bytes(1 << 20)  # longer than any text that fits the context
    image = {"type": "image_url", "image_url": {"url": Picture(large, "it").data_url()}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "what is it"}]}]}
    requests = [{"url": "/v1/chat/completions", "body": body}, {"prompt": "what is it", "images": ["dog"]}]
    requests += [{"messages": about("cat.png", "dog")}, {"prompt": "a", "images": ["absent.png"]}]
    Path("in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in requests))
    output = command("batch", model, "-f", "in.jsonl", *FLAGS, status=1).out
    *answers, failure = sorted(map(json.loads, output.splitlines()), key=lambda record: record["custom_id"])
    contents = [record["response"]["body"]["choices"][0]["message"]["content"] for record in answers]
    assert contents == [expected(about(*images))["content"] for images in ([CAT], [DOG], [CAT, DOG])]
    assert "absent.png: No such file" in failure["error"]["message"]


def test_a_resumed_batch_asks_again_about_an_image_that_changed(command, model, expected):
    requests = [{"prompt": "what is it", "images": ["cat.png"]}, {"messages": about("dog", "cat.png")}]
    requests += [{"messages": about("dog")}, {"prompt": "an image"}]
    Path("in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in requests))
    arguments = "batch", model, "-f", "in.jsonl", "-o", "out", *FLAGS
    command(*arguments)
    assert "0 lines answered, and 4 kept" in command(*arguments).err
    Path("cat.png").write_bytes(DOG)
    assert "2 lines answered, and 2 kept" in command(*arguments).err
    written = Path("out").read_text()
    *answers, text = sorted(map(json.loads, written.splitlines()), key=lambda record: record["custom_id"])
    contents = [record["response"]["body"]["choices"][0]["message"]["content"] for record in answers]
    assert contents == [expected(about(*images))["content"] for images in ([DOG], [DOG, DOG], [DOG])]
    assert text["id"].endswith(xxhash.xxh3_64_hexdigest(json.dumps(requests[-1]).encode()))
    Path("cat.png").unlink()
    assert "restore the image" in command(*arguments, status=1).err and Path("out").read_text() == written


def test_a_batch_is_not_resumed_with_another_projector(command, model):
    Path("in.jsonl").write_text(json.dumps({"prompt": "a", "images": ["dog"]}))
    for seed, status in ((0, 0), (0, 0), (1, 1)):
        projector = write_projector(Path(f"eyes{status}"), "idefics3", seed=seed)
        result = command("batch", model, "--mmproj", projector, "-f", "in.jsonl", "-o", "out", *FLAGS, status=status)
    assert "the projector" in result.err


def test_a_batch_knows_the_projector_beside_its_model_too(command, model):
    shutil.copy(model, "own.gguf")
    Path("in.jsonl").write_text(json.dumps({"prompt": "a"}) + "\n" + json.dumps({"prompt": "a", "images": ["dog"]}))
    arguments = "batch", "own.gguf", "-f", "in.jsonl", "-o", "out", *FLAGS
    assert "has no projector" in command(*arguments, status=1).err
    write_projector(Path("mmproj-own.gguf"), "idefics3")
    assert "1 line answered, and 1 kept" in command(*arguments).err
    written = Path("out").read_text()
    write_projector(Path("mmproj-own.gguf"), "idefics3", seed=1)
    assert "the projector" in command(*arguments, status=1).err and Path("out").read_text() == written
