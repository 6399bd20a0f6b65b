"""The served model, and how a call in any protocol becomes requests to it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from minillm.errors import InputError
from minillm.runtime.request import Request
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.text.replies import Reply
from minillm.text.template import Objects
from minillm.text.tools import Toolbox


@dataclass(frozen=True)
class Service:
    runtime: Runtime
    name: str
    reasoning: bool | None  # where a call does not say
    speculate: bool
    started: int = field(default_factory=lambda: int(time.time()))

    def settings(self, options: Mapping[str, Any]) -> Settings:
        return self.runtime.defaults.updated({**options, "speculate": self.speculate})

    def complete(self, prompt: list[int], settings: Settings, count: int) -> list[Request]:
        seeds = [-1 if settings.seed == -1 else settings.seed % 2**64 + index for index in range(count)]
        return [self.runtime.request(list(prompt), replace(settings, seed=seed)) for seed in seeds]

    def chat(
        self, messages: Objects, toolbox: Toolbox | None, reasoning: bool | None, settings: Settings, count: int
    ) -> list[tuple[Request, Reply]]:
        runtime, template = self.runtime, self.runtime.template
        if toolbox and (grammar := toolbox.grammar()):
            if settings.constrained:
                raise InputError("required or strict tool calls cannot be combined with response_format or a grammar")
            settings = replace(settings, grammar=grammar)
        elif toolbox and settings.json_schema is not None:
            raise InputError('response_format leaves no way to call a tool; send it with tool_choice "none"')
        reasoning = runtime.reasoning(reasoning, settings)
        prompt = template.encode(
            messages,
            tools=toolbox.tools if toolbox else None,
            reasoning=self.reasoning if reasoning is None else reasoning,
        )
        # Constrained text is never reasoning, even where the template insists on opening it.
        prompt_end = "" if settings.constrained else runtime.tokenizer.decode(prompt[-20:], special=True)
        return [(each, Reply(toolbox, template.source, prompt_end)) for each in self.complete(prompt, settings, count)]
