"""`minillm pull`: download a model without running it."""

from minillm.commands.options import ModelName
from minillm.commands.terminal import note, show, size_text


def pull(model_name: ModelName) -> None:
    """Download a model, or bring it up to date, and convert it if need be. Prints its file's path.

    \b
    minillm pull HuggingFaceTB/SmolLM2-135M-Instruct
    minillm pull ibm-granite/granite-4.0-350m:Q4_K_M
    """
    from minillm.files.gguf import read_gguf
    from minillm.hub.library import downloaded, total_size
    from minillm.hub.sources import resolve

    read_gguf(path := resolve(model_name, update=True))
    show(f"{path}\n")
    for model in (model for model in downloaded() if path in model.files):
        note(f"{model.name} is ready, in {size_text(model.size)}.")
        if size := total_size(model.download):
            note(f"It runs without its download of {size_text(size)}: minillm rm --download {model.stem}")
