"""Compare the likelihoods behind `choose` with transformers', on a published model.

    python -m tools.check_choose user/repo

The repository runs by its name, as F16 and Q8_0. transformers, in float32, scores each label as a whole conversation
that its own template and tokenizer made, up to the token that ends the turn.
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from minillm.runtime.chooser import Chooser
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime

# Several labels share their first tokens, or begin with a whole other label.
QUESTIONS = {
    "Is this spam or not spam?\n\nYou have won a prize! Click here.": ["spam", "not spam", "not sure"],
    "Is this review positive or negative? Answer with one word.\n\nIt broke.": ["Positive", "Negative", "Neutral"],
    "Where is the Statue of Liberty? Give only the name.": ["New York", "New York City", "New Jersey", "Paris"],
    "What is 6 times 2? Give only the number.": ["1", "12", "120", "8"],
    "Say yes or no: is ice cold?": ["Yes", "Yes.", "yes", "No", "No."],
    "Translate 'coffee' into French. Give only the word.": ["café", "Café", "cafétéria", "咖啡"],
}


def peer_likelihoods(name: str) -> list[np.ndarray]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def likelihood(question: str, label: str) -> float:
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": label}]
        start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        ids = ids[: ids.index(tokenizer.eos_token_id, start) + 1]
        with torch.no_grad():
            logs = model(torch.tensor([ids[:-1]]), logits_to_keep=len(ids) - start).logits[0].double().log_softmax(-1)
        return logs[range(len(logs)), ids[start:]].sum().item()

    return [np.array([likelihood(question, label) for label in labels]) for question, labels in QUESTIONS.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("repository")
    name = parser.parse_args().repository
    expected = peer_likelihoods(name)
    for source in (f"{name}:F16", f"{name}:Q8_0"):
        runtime = Runtime(source, LoadOptions("cpu"))
        choices = [
            Chooser(runtime, labels).request([{"role": "user", "content": q}]) for q, labels in QUESTIONS.items()
        ]
        list(runtime.completed(choices, 8))
        errors, gaps, divergences, same = [], [], [], 0
        for choice, logs in zip(choices, expected, strict=True):
            ours, theirs = np.array([*choice.probabilities.values()]), np.exp(logs - np.logaddexp.reduce(logs))
            errors += [*abs([*choice.likelihoods.values()] - logs)]
            gaps.append(abs(ours - theirs).max())
            divergences.append((theirs * np.log(theirs / ours)).sum())
            same += ours.argmax() == theirs.argmax()
        print(
            f"{source}: log-likelihoods off by {np.mean(errors):.4f} on average and {max(errors):.4f} at most; "
            f"probabilities by {max(gaps):.4f} at most; KL {np.mean(divergences):.1e}; "
            f"same best label {same} of {len(choices)}"
        )


if __name__ == "__main__":
    main()
