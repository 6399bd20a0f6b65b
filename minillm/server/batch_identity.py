"""What a batch's answers depend on, so that one output file never mixes those of two models or two sets of flags."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minillm.runtime.identity import model_hash, value_hash
from minillm.runtime.settings import Settings
from minillm.server.service import Service


class Run(NamedTuple):
    model: str  # a hash of its content, with its adapters'
    flags: str  # a hash of every other choice, but for the two limits below, which a later run may raise
    max_tokens: int  # -1 for no limit
    context: int

    @property
    def most_tokens(self) -> float:
        return math.inf if self.max_tokens == -1 else self.max_tokens

    def difference(self, earlier: "Run") -> str | None:
        """Why this run cannot keep an earlier one's answers."""
        if earlier.model != self.model:
            return "another model or other adapters: the files' content or a scale differs"
        if earlier.flags != self.flags:
            flags = "-p, --choices, sampling, --system, the template, the projector, --cache-type"
            return f"other flags ({flags}, or a -c that changes this model's RoPE)"
        if earlier.most_tokens > self.most_tokens or earlier.context > self.context:
            return f"a run with more room (-n {earlier.max_tokens} -c {earlier.context}); allow at least as much"
        return None


def identify(service: Service, scales: Sequence[float], **choices: Any) -> Run:
    """Stored outputs hold these hashes. A new choice must leave them as they are while it has its default."""
    file, settings, usual = service.runtime.file, service.settings({}), vars(Settings())
    choices |= {"template": file.chat_template, "tool_template": file.tool_template, "reasoning": [service.reasoning]}
    choices |= {f"ollama_{name}": getattr(service.runtime.modelfile, name) for name in ("system", "messages", "stop")}
    choices = {name: value for name, value in choices.items() if value}
    choices |= {name: value for name, value in vars(settings).items() if value != usual[name] and name != "max_tokens"}
    return Run(model_hash(file, scales), value_hash(choices), settings.max_tokens, file.context)
