"""One hash for each family and format, of logits and of what is sampled from them, which every CPU must give.

`python -m tests.arch.recorded_bits [CASE]...` checks them without pytest, as tools/check_arm.sh needs. With `--record`
it writes them, which is right only when the arithmetic was meant to change.
"""

import hashlib
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import minillm
from minillm.backends import open_backend
from minillm.quant.formats import FAST_TYPES
from tests.models import ENCODERS, TINY, tiny_model

RECORDED = Path(__file__).with_suffix(".json")
TOKENS = [(1 + 37 * i * i + 11 * i) % 509 for i in range(300)]  # past a page of the cache
CASES = [f"{family} Q4_0 f16" for family in TINY] + [f"llama {name} f16" for name in FAST_TYPES if name != "Q4_0"]
CASES += ["llama Q4_0 q8_0", "gemma4 Q4_K q8_0", "deepseek2 Q4_0 q8_0", "modern-bert Q4_0 f16"]
SEEING = {"idefics3": "llama", "qwen3vl_merger": "qwen3vl", "gemma3": "gemma3", "gemma4v": "gemma4", "lfm2": "lfm2"}
CASES += [f"{kind} Q8_0 pictures" for kind in SEEING] + ["idefics3 F16 pictures"]


def logits_with_pictures(folder, kind, type_name, threads=2):
    from tests.projectors import Seeing, picture, write_projector  # the other cases need no Pillow

    deepstack = int(kind == "qwen3vl_merger")
    projector = write_projector(Path(folder) / "mmproj.gguf", kind, 64, type_name, deepstack=deepstack)
    model = tiny_model(folder, SEEING[kind], type_name, context=1024)
    with closing(open_backend("cpu", threads=threads)) as backend:
        seeing = Seeing(backend, model, projector)
        return seeing.logits(seeing.prompt("a", picture(75, 43), "b", picture(13, 22), "c"))


def digest(folder, case):
    family, type_name, cache_type = case.split()
    if cache_type == "pictures":
        return hashlib.sha256(logits_with_pictures(folder, family, type_name).tobytes()).hexdigest()[:16]
    long_rope = {"rope.scaling.original_context_length": 4} if family == "phi3" else {}  # for the short prompt too
    path = tiny_model(folder, family, type_name, vocabulary=1500, **long_rope)
    with minillm.load(path, backend="cpu", threads=2, cache_type=cache_type) as model:
        if family in ENCODERS:
            return hashlib.sha256(model.embed([TOKENS, TOKENS[:5]], normalize=False).tobytes()).hexdigest()[:16]
        session = model.session()
        rows = [session.eval(TOKENS[:200]), session.eval(TOKENS[200:297], all_logits=True)]
        rows += [session.eval([token]) for token in TOKENS[297:]]
        answers = [
            model.generate_batch([TOKENS[:5]], max_tokens=6, seed=1, logprobs=2, top_k=top_k, min_p=0)[0].logprobs
            for top_k in (40, 0)
        ]
    return hashlib.sha256(b"".join(row.tobytes() for row in rows) + repr(answers).encode()).hexdigest()[:16]


if __name__ == "__main__":
    cases = [case for case in CASES if case in sys.argv] or CASES
    with tempfile.TemporaryDirectory() as scratch:
        digests = {case: digest(scratch, case) for case in cases}
    if sys.argv[1:] == ["--record"]:
        RECORDED.write_text(json.dumps(digests, indent=0) + "\n", encoding="utf-8")
    wrong = [case for case in cases if digests[case] != json.loads(RECORDED.read_bytes())[case]]
    print(f"{len(cases) - len(wrong)} of {len(cases)} cases have the recorded bits", *wrong, sep="\n")
    sys.exit(bool(wrong))
