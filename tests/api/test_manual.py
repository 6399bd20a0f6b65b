"""The examples that the README and the Python manual open with run, and print what their comments say."""

import re
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

import minillm
from tests.arch.cases import case_model

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "python.md").read_text("utf-8").partition("\n## ")[0]
README = (ROOT / "README.md").read_text("utf-8")
ORDER = '{"fruit": "plums", "count": 12}'
CALL = '<tool_call>\n{"name": "stock", "arguments": {"fruit": "plums"}}\n</tool_call>'


def run(page, capsys):
    """Returns the examples' variables, the lines that they printed, and those that their comments promise."""
    code, variables = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {"__name__": __name__}
    exec(compile(code, "<examples>", "exec"), variables)
    return variables, capsys.readouterr().out.splitlines(), re.findall(r"print\(.*\)  # (.*)", code)


@pytest.fixture
def tiny_models(path, tmp_path, monkeypatch):
    load, encoder = minillm.load, case_model(tmp_path, "bert", type_name="Q8_0")
    monkeypatch.setattr(minillm, "load", lambda name: load(encoder if "MiniLM" in name else path, backend="cpu"))


@pytest.mark.usefixtures("tiny_models")
def test_the_manual_with_scripted_answers(says, capsys):
    says("Lima.", "Scattering.", ORDER, CALL, "There are 42.", "Hello.", "A city.", "A city.")
    variables, printed, promised = run(MANUAL, capsys)
    label = printed[3]  # which random weights choose
    assert label in variables["probabilities"] and variables["messages"][2]["content"] == "42"
    count, _, roles, shape = promised
    assert printed == ["Lima.", "Scattering.", count, label, roles, "There are 42.", "Hello.", *["A city."] * 2, shape]


@pytest.mark.usefixtures("tiny_models")
def test_the_readme_with_scripted_answers(says, capsys):
    says("Paris.", ORDER)
    answer, order, probabilities = run(README, capsys)[1]
    assert (answer, order) == ("Paris.", "Order(fruit='plums', count=12)") and probabilities.startswith("{'Green': ")


@pytest.mark.exhaustive
def test_the_manual_with_its_own_models(capsys):
    for name in re.findall(r'minillm\.load\("(.*?)"', MANUAL):
        if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
            pytest.skip(f"{name} is not downloaded")
    variables, printed, promised = run(MANUAL, capsys)
    assert len(promised) == 4 and set(promised) <= set(printed) and "42" in variables["messages"][-1]["content"]
    assert variables["similarities"][0] > variables["similarities"][1]
