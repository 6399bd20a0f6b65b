"""Records how `transformers` renders a folder of chat templates. Needs transformers, but not PyTorch.

python -m tools.record_templates ../shared/chat-templates > tests/text/recorded/templates.json
"""

import json
import sys
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.text.conversations import observe

TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="<|endoftext|>"
)


def render(source: str, messages: list, tools: list | None, reasoning: bool | None, prompt: bool) -> str | None:
    options = {} if reasoning is None else {"enable_thinking": reasoning}
    try:
        return TOKENIZER.apply_chat_template(
            messages, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=prompt, **options
        )
    except Exception:  # A template refuses by failing, in whatever way.
        return None


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).glob("*.jinja"))
    print(json.dumps({path.name: observe(partial(render, path.read_text("utf-8"))) for path in paths}, indent=1))
