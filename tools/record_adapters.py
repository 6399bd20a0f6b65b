"""Record llama.cpp's logits for the adapted models of tests/arch/lora_cases.py. Needs llama-cpp-python.

Run it from the checkout: python -m tools.record_adapters

Only a sample of the logits is kept, so this also prints the reference backend's error over all of them.
"""

import json
import tempfile

from minillm.backends import bind
from tests.arch.cases import CONTEXT, SAMPLE, TOKENS, run, worst_error
from tests.arch.lora_cases import RECORDED, RECORDED_CASES, adapted_program, recorded_case
from tools.peer import VERSION, peer_logits


def main():
    recorded = {"made by": f"tools/record_adapters.py with {VERSION}"}
    print(f"{'worst relative error':24} {'adapted':>8} {'plain':>8}")
    for name in RECORDED_CASES:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            model, lora = recorded_case(folder, name)
            theirs = peer_logits(model, TOKENS, CONTEXT, lora=lora)
            engines = (bind(adapted_program(model, each), CONTEXT, "reference")[1] for each in (lora, []))
            print(f"{name:24}", *(f"{worst_error(run(engine, len(TOKENS)), theirs):8.3%}" for engine in engines))
        recorded[name] = [[float(f"{logit:.4g}") for logit in row] for row in theirs[SAMPLE]]
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in recorded.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
