"""Answers a column of questions on a Ray cluster, or on this machine where there is none.

pip install "ray[data]"
python examples/ray_data.py [MODEL]
"""

import sys

import ray

import minillm

THREADS = 1


class Answerer:
    """Ray makes one of these in each worker. The model arrives as its name and is loaded there, once."""

    def __init__(self, model: minillm.Model) -> None:
        self.model = model

    def __call__(self, batch: dict) -> dict:
        conversations = [[{"role": "user", "content": question}] for question in batch["question"]]
        answers = self.model.chat_batch(conversations, max_tokens=24, temperature=0)
        return {**batch, "answer": [answer.text for answer in answers]}


if __name__ == "__main__":
    model = minillm.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", threads=THREADS)
    countries = ["France", "Japan", "Egypt", "Peru", "Norway", "Kenya", "Italy", "Canada"]
    questions = ray.data.from_items([{"question": f"What is the capital of {name}?"} for name in countries])
    workers = ray.data.ActorPoolStrategy(min_size=1, max_size=8)
    answers = questions.map_batches(
        Answerer, fn_constructor_args=[model], batch_size=4, num_cpus=THREADS, compute=workers
    )
    for row in answers.iter_rows():
        print(row["question"], "->", row["answer"])
