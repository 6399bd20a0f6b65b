"""SmolLM2, from its hub name to an answer."""

import os

import pytest
from huggingface_hub import hf_hub_download

import minillm
from minillm.commands import main

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_it_answers_sensibly(quant, tmp_path):
    try:
        hf_hub_download(NAME, "model.safetensors")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the hub cannot be reached: {error}")
    with pytest.raises(SystemExit, match="0"):
        main(["convert", NAME, "-o", str(tmp_path / "smol.gguf"), "--type", quant])
    with minillm.load(tmp_path / "smol.gguf", backend="cpu") as model:
        answer = model.chat(
            [{"role": "user", "content": "What is the capital of France?"}], temperature=0, max_tokens=200
        )
        assert "Paris" in "".join(answer)
        assert answer.finish_reason == "stop"
