"""Compare published embedding and reranking models with sentence-transformers.

    python -m tools.check_embeddings user/repo [FILE]...

The repository runs by its name, as F16 and Q8_0. Each FILE is the same model from another converter.
"""

import argparse
import random
from itertools import combinations
from pydoc_data.topics import topics

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

import minillm

QUERY = "How does a for loop end early?"
PEER = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}  # and not the checkpoint's own type
FOREIGN = [
    "Le café était déjà fermé, et Zoë a commandé une crème brûlée à Århus.",
    "Decomposed: cafe\u0301, nai\u0308ve, and the ﬁnal ＦＵＬＬ-width ligature ½.",
    "東京タワーは1958年に完成した。这是一个很好的例子。 오늘 날씨가 좋습니다.",
    "I loved it 😍🎉 and so did the whole family 👨‍👩‍👧‍👦, 10/10 ❤️",
    "Привет, как дела? Γειά σου κόσμε. مرحبا بالعالم नमस्ते दुनिया",
    "  Tabs\tand\nline ends,\u00a0a no-break space,   and STRASSE or Straße.  ",
]


def passages(count: int) -> list[str]:
    words, rng = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)
    return [" ".join(words[(first := rng.randrange(len(words))) : first + rng.randint(8, 140)]) for _ in range(count)]


def check_ranking(name: str, sources: list[str], texts: list[str]) -> None:
    expected = CrossEncoder(name, **PEER).predict([(QUERY, text) for text in texts], activation_fn=lambda x: x)
    pairs = [(a, b) for a, b in combinations(range(len(texts)), 2) if abs(expected[a] - expected[b]) >= 0.2]
    for source in sources:
        scores = minillm.load(source, backend="cpu").rerank(QUERY, texts, truncate=True)
        swapped = sum((scores[a] > scores[b]) != (expected[a] > expected[b]) for a, b in pairs)
        print(f"{source}: {swapped} of {len(pairs)} pairs swapped; worst error {abs(scores - expected).max():.3f}")


def check_vectors(name: str, sources: list[str], texts: list[str]) -> None:
    peer = SentenceTransformer(name, **PEER)
    expected = peer.encode(texts, normalize_embeddings=True).astype(np.float64)
    for source in sources:
        vectors = minillm.load(source, backend="cpu", context=peer.max_seq_length).embed(texts, truncate=True)
        cosines = (vectors * expected).sum(axis=1)
        print(f"{source}: least cosine {cosines.min():.6f}, for {texts[cosines.argmin()][:30]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("repository")
    parser.add_argument("files", nargs="*")
    options = parser.parse_args()
    name = options.repository
    check = check_ranking if "cross-encoder" in name else check_vectors
    check(name, [f"{name}:F16", f"{name}:Q8_0", *options.files], FOREIGN + passages(120))


if __name__ == "__main__":
    main()
