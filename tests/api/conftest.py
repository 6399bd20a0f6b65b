import pytest

import minillm
from minillm.runtime.request import Request
from tests.commands.scripted import saying
from tests.models import tiny_model
from tests.talk import runtime_of

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="package")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=4096, **{"tokenizer.chat_template": TEMPLATE})


@pytest.fixture(scope="package")
def shared_model(path):
    with minillm.load(path, backend="cpu", threads=1) as model:
        yield model


@pytest.fixture
def model(shared_model):
    yield shared_model
    vars(runtime_of(shared_model).runner.engine).pop("step", None)


@pytest.fixture
def says(monkeypatch):
    """Has the model give these answers in turn. Returns a list that gets each one's prompt."""

    def script(*texts):
        prompts, answers = [], {}

        def choose(request, logits):
            if request not in answers:
                answers[request] = saying(texts[len(prompts)])
                prompts.append(request.tokenizer.decode(request.history, special=True))
            return answers[request](request, logits)

        monkeypatch.setattr(Request, "choose", choose)
        return prompts

    return script
