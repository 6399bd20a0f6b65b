"""Compare the likelihoods behind `choose` with transformers', on a published model.

    python -m tools.check_choose user/repo

The repository runs by its name, as F16 and Q8_0. transformers, in float32, scores each label as a whole conversation
that its own template and tokenizer made, up to the token that ends the turn. llama.cpp does the same with the Q8_0
file, which shows how much of the difference comes with quantising.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from minillm.runtime.chooser import Chooser
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime
from tools.peer import peer_logits

# Several labels share their first tokens, or begin with a whole other label.
QUESTIONS = {
    "Is this spam or not spam?\n\nYou have won a prize! Click here.": ["spam", "not spam", "not sure"],
    "Is this review positive or negative? Answer with one word.\n\nIt broke.": ["Positive", "Negative", "Neutral"],
    "Where is the Statue of Liberty? Give only the name.": ["New York", "New York City", "New Jersey", "Paris"],
    "What is 6 times 2? Give only the number.": ["1", "12", "120", "8"],
    "Say yes or no: is ice cold?": ["Yes", "Yes.", "yes", "No", "No."],
    "Translate 'coffee' into French. Give only the word.": ["café", "Café", "cafétéria", "咖啡"],
}


def conversations(name: str) -> list[list[tuple[list[int], int]]]:
    """For each label of each question: the ids up to the end of the turn, and where the label starts."""
    tokenizer = AutoTokenizer.from_pretrained(name)

    def answered(question: str, label: str) -> tuple[list[int], int]:
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": label}]
        start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        return ids[: ids.index(tokenizer.eos_token_id, start) + 1], start

    return [[answered(question, label) for label in labels] for question, labels in QUESTIONS.items()]


def likelihood(logits: np.ndarray, ids: list[int], start: int) -> float:
    logs = torch.tensor(logits[start - 1 : -1]).double().log_softmax(-1)
    return logs[range(len(logs)), ids[start:]].sum().item()


def report(name: str, found: list[list[float]], expected: list[list[float]]) -> None:
    errors = abs(np.concatenate(found) - np.concatenate(expected))
    pairs = [[np.exp(logs - np.logaddexp.reduce(logs)) for logs in pair] for pair in zip(found, expected, strict=True)]
    print(
        f"{name}: log-likelihoods off by {errors.mean():.3f} on average; "
        f"probabilities by {max(abs(ours - theirs).max() for ours, theirs in pairs):.3f} at most; "
        f"KL {np.mean([theirs @ np.log(theirs / ours) for ours, theirs in pairs]):.1e}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("repository")
    name = parser.parse_args().repository
    cases, model = conversations(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def scored(logits_of: Callable[[list[int]], np.ndarray]) -> list[list[float]]:
        return [[likelihood(logits_of(ids), ids, start) for ids, start in labels] for labels in cases]

    expected = scored(lambda ids: model(torch.tensor([ids])).logits[0].detach().numpy())
    for source in (f"{name}:F16", f"{name}:Q8_0"):
        runtime = Runtime(source, LoadOptions("cpu"))
        asked = (([{"role": "user", "content": question}], labels) for question, labels in QUESTIONS.items())
        choices = [Chooser(runtime, labels).request(messages) for messages, labels in asked]
        list(runtime.completed(choices, 8))
        report(source, [[*choice.likelihoods.values()] for choice in choices], expected)
    report(f"{source} in llama.cpp", scored(lambda ids: peer_logits(runtime.file.gguf.path, ids, 128)), expected)


if __name__ == "__main__":
    main()
