"""A model's summary as lines of text, for `inspect` and `selftest`."""

from typing import Any

from minillm.measure.summary import Facts

_SHOWN_CHARACTERS = 70


def overview_lines(facts: Facts) -> list[str]:
    rows = [("file", facts["path"]), ("format", f"GGUF V{facts['version']}")]
    rows += [(key, _brief(facts[key])) for key in ("architecture", "name", "purpose") if facts[key] is not None]
    rows += [(f"type {name}", f"{of['tensor_count']} tensors, {_size(of)}") for name, of in facts["types"].items()]
    rows.append(("parameters", f"{_rounded(facts['parameters'])} in {facts['tensor_count']} tensors"))
    if experts := facts["experts"]:
        active = _rounded(experts["active_parameters"])
        rows.append(("experts", f"{experts['used']} of {experts['count']} a token, so {active} parameters are active"))
    rows.append(("size", _size(facts)))
    if memory := facts["memory"]:
        names = {"weights": "weights", "kv_cache": "KV cache", "recurrent_state": "recurrent state"}
        parts = ", ".join(f"{name} {_mebibytes(memory[key])}" for key, name in names.items() if memory[key])
        rows.append(("memory", f"{_mebibytes(memory['total'])} at a context of {memory['context']} ({parts})"))
    for each in facts["speeds"]:
        speed = f"about {each['prompt']:,.0f} tokens/s on prompts, and {each['generation']:,.1f} generating"
        rows.append(("speed", f"{each['device']}: {speed}{' (auto takes this)' * each['chosen']}"))
    rows.append(("minillm runs it", "yes" if facts["runnable"] else "no"))
    rows += [("problem", text) for text in facts["problems"]] + [("note", text) for text in facts["notes"]]
    return _columns(rows)


def metadata_lines(facts: Facts) -> list[str]:
    return _columns([(_brief(key), _brief(value)) for key, value in facts["metadata"].items()])


def tensor_lines(facts: Facts) -> list[str]:
    return _columns([(_brief(tensor["name"]), f"{tensor['type']:8}{tensor['shape']}") for tensor in facts["tensors"]])


def _columns(rows: list[tuple[str, str]]) -> list[str]:
    width = max((len(label) for label, _ in rows), default=0)
    return [f"{label:{width}} = {value}" for label, value in rows]


def _rounded(count: int) -> str:
    return f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.2f} M"


def _size(totals: Facts) -> str:
    if totals["bytes"] is None:
        return "size unknown"
    bits = totals["bits_per_weight"]
    return _mebibytes(totals["bytes"]) + (f" ({bits:.2f} BPW)" if bits else "")


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.2f} MiB"


def _brief(value: Any) -> str:
    """One short line, with a file's control characters spelled out."""
    if isinstance(value, dict):
        return f"{value['length']} items: {_brief(value['first'])}"
    if isinstance(value, float):
        return f"{value:.7g}"
    text = repr(value[: _SHOWN_CHARACTERS + 1])[1:-1] if isinstance(value, str) else repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
