"""The Mamba-2 mixer, which hybrid families have in place of most of their attention."""

from dataclasses import dataclass
from math import inf
from typing import Any

from minillm.arch.blocks import attention, convolved
from minillm.arch.keys import MAX_STATE_SIZE, MAX_TAPS, Keys
from minillm.arch.parameters import Parameters
from minillm.arch.recipe import Config, Names
from minillm.arch.spec import Mixer
from minillm.errors import ModelError
from minillm.program import Affine, Gate, Norm, Op, StateSpace


@dataclass(frozen=True)
class MambaSpec(Mixer):
    kind = "linear_attention"
    width: int  # of all the heads
    heads: int
    groups: int  # of neighbouring heads, which share their keys, their queries and a norm
    state_size: int  # of a key
    taps: int


def read_mamba(keys: Keys) -> MambaSpec:
    width, heads, groups = (keys.count(f"ssm.{name}") for name in ("inner_size", "time_step_rank", "group_count"))
    if width % heads or heads % groups:
        raise ModelError(
            f"the model's Mamba layers cannot divide {width} columns among {heads} heads in {groups} groups"
        )
    state_size = keys.count("ssm.state_size", most=MAX_STATE_SIZE)
    return MambaSpec(width, heads, groups, state_size, keys.count("ssm.conv_kernel", least=2, most=MAX_TAPS))


def mamba_or_attention(x: Op, block: Parameters) -> Op:
    mixer = block.layer.mixer
    return _mamba(x, block, mixer) if isinstance(mixer, MambaSpec) else attention(x, block)


def _mamba(x: Op, block: Parameters, spec: MambaSpec) -> Op:
    """In place of a growing cache, each head keeps a fading sum of its keys times its values."""
    key_width = spec.groups * spec.state_size
    widths = spec.width, spec.width, key_width, key_width, spec.heads
    gate, *blended, decay = (linear(x) for linear in block.linear("ssm_in", x.width, sum(widths)).split(*widths))
    values, keys, queries = convolved(blended, block, spec.taps, biased=True)

    # Each token chooses how far every head steps. A long step writes more, and forgets more.
    decay = Affine(decay, bias=block.vector("ssm_dt.bias", spec.heads))
    decay_rate, skip = (block.matrix(name, 1, spec.heads).to_floats().flatten() for name in ("ssm_a", "ssm_d"))
    mixed = StateSpace(queries, keys, values, decay, decay_rate, spec.groups, spec.heads // spec.groups, skip)

    gain = block.matrix("ssm_norm.weight", spec.width // spec.groups, spec.groups).to_floats().flatten()
    normed = Norm(Gate(gate, mixed, "silu"), gain, block.spec.epsilon, groups=spec.groups)
    return block.project("ssm_out", normed, x.width)


def mamba_keys(config: Config, spec: MambaSpec) -> dict[str, Any]:
    # Version 5 of transformers writes infinity as an object.
    if (limit := config.get("time_step_limit")) not in (None, [0, inf], [0, {"__float__": "Infinity"}]):
        raise ModelError(f"the model sets time_step_limit to {limit!r:.60}, which minillm cannot run")
    return {
        "ssm.inner_size": spec.width,
        "ssm.time_step_rank": spec.heads,
        "ssm.group_count": spec.groups,
        "ssm.state_size": spec.state_size,
        "ssm.conv_kernel": spec.taps,
    }


def mamba_names(module: str) -> Names:
    parts = {"in": "in_proj", "conv1d": "conv1d", "dt.bias": "dt_bias", "a": "A_log", "d": "D", "norm": "norm"}
    return {f"ssm_{role}": f"{module}.{part}" for role, part in (parts | {"out": "out_proj"}).items()}
