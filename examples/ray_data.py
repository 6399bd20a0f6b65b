"""Answers and embeds a column of questions on a Ray cluster, or on this machine where there is none.

pip install "ray[data]"
python examples/ray_data.py [CHAT_MODEL [EMBEDDING_MODEL]]
"""

import sys

import ray

import minillm

THREADS = 1
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]


class Answerer:
    """Ray makes one of these in each worker. The model arrives as its name and is loaded there, once."""

    def __init__(self, model: minillm.Model) -> None:
        self.model = model

    def __call__(self, batch: dict) -> dict:
        conversations = [[{"role": "user", "content": question}] for question in batch["question"]]
        answers = self.model.chat_batch(conversations, max_tokens=24, temperature=0)
        return {**batch, "answer": [answer.text for answer in answers]}


class Embedder:
    def __init__(self, model: minillm.Model) -> None:
        self.model = model

    def __call__(self, batch: dict) -> dict:
        return {**batch, "vector": self.model.embed(batch["question"])}


def add_column(rows: ray.data.Dataset, worker: type, name: str) -> ray.data.Dataset:
    model, pool = minillm.load(name, threads=THREADS), ray.data.ActorPoolStrategy(min_size=1, max_size=8)
    return rows.map_batches(worker, fn_constructor_args=[model], batch_size=4, num_cpus=THREADS, compute=pool)


if __name__ == "__main__":
    chat_model, embedding_model = [*sys.argv[1:], *MODELS[len(sys.argv[1:]) :]]
    countries = ["France", "Japan", "Egypt", "Peru", "Norway", "Kenya", "Italy", "Canada"]
    questions = ray.data.from_items([{"question": f"What is the capital of {name}?"} for name in countries])
    for row in add_column(questions, Answerer, chat_model).iter_rows():
        print(row["question"], "->", row["answer"])
    for row in add_column(questions, Embedder, embedding_model).iter_rows():
        print(row["question"], "->", row["vector"][:3], "...")
