import json

import numpy as np
import pytest

from minillm.backends.cpu.codegen.isa import ISAS
from minillm.backends.cpu.matrices.choice import Choice, variants_of
from minillm.picker.profile import SHIPPED, load_cost_model, save_profile, shipped_cost_model, user_profile
from minillm.quant.formats import FAST_TYPES, FLOAT_TYPES

VARIANTS = variants_of(ISAS["avx2"], "Q4_0")
CHEAP, DEAR = [0, 0, 1, 0, 0], [0, 0, 2, 0, 0]
PREFERS_LAST = {variant.key: DEAR for variant in VARIANTS} | {VARIANTS[-1].key: CHEAP}


def picked_for_one_token():
    return VARIANTS[load_cost_model("avx2", "chip").pick(VARIANTS, 2048, 1, 2048, 2)]


@pytest.mark.parametrize("family", [*ISAS, "avx512-intel"])
def test_each_instruction_set_has_usable_costs(family):
    model = shipped_cost_model(family)
    for type_name in FAST_TYPES:
        variants = variants_of(ISAS[family.removesuffix("-intel")], type_name)
        if family == "avx512":  # these were never timed on AMD's CPUs
            variants = [each for each in variants if not {"chunked", "l2"} & {*each.traits}]
        assert np.isfinite(model.predict(variants, 2048, 7, 2048, 4)).all()
        one, many = model.predict(variants, 2048, [1, 480], 2048, 4).T
        # Where memory is the limit, a tile of two tokens can tie with the mat-vec. For a prompt it is never near.
        assert variants[0].nr == 1 and one[0] < 1.15 * one.min() and many[0] > many.min()
        choice = Choice.cheapest(variants, model.handicapped(variants, 2048, range(513), 2048, 4), 2048, 2048)
        narrow, wide = (choice.variants[tile].nr for _, _, tile, *_ in choice.by_tokens[[1, 480]])
        assert wide >= 2
        if type_name not in FLOAT_TYPES:  # whose one token waits for memory so long that every tile ties
            assert narrow <= 2 and narrow < wide


def test_one_token_takes_the_mat_vec_even_where_a_wider_tile_is_priced_lower():
    variants = variants_of(ISAS["avx512"], "Q8_0")
    seconds = np.array([[1 / variant.nr] * 33 if variant.mr == 64 else [2] * 33 for variant in variants])
    choice = Choice.cheapest(variants, seconds, 2048, 2048)
    names = [choice.variants[tile].name for _, _, tile, *_ in choice.by_tokens[1:5]]
    assert names == ["64x1", "64x2", "64x3", "64x7-chunked"]


def test_shipped_profiles_say_where_they_came_from():
    profiles = [json.loads(path.read_text()) for path in SHIPPED.glob("*.json")]
    assert profiles and all({"made_by", "date", "hardware"} <= profile.keys() for profile in profiles)


def test_a_version_1_profile_overrides_the_shipped_one():
    assert picked_for_one_token().nr == 1
    user_profile("chip").parent.mkdir()
    user_profile("chip").write_text(json.dumps({"version": 1, "costs": PREFERS_LAST}))
    assert picked_for_one_token() == VARIANTS[-1]


@pytest.mark.filterwarnings("error")
def test_a_profile_from_before_some_kernels_keeps_its_choices_and_gains_them():
    slower = {key: [9 * cost for cost in costs] for key, costs in shipped_cost_model("avx2").costs.items()}
    older = {key: costs for key, costs in slower.items() if "staged" not in key} | {"Q4_0/16x4-k2048": CHEAP}
    save_profile(user_profile("chip"), older | {VARIANTS[0].key: DEAR}, {})
    assert picked_for_one_token() != VARIANTS[0]
    assert "staged" in VARIANTS[load_cost_model("avx2", "chip").pick(VARIANTS, 2048, 480, 2048, 2)].name


def test_tuning_one_model_keeps_the_types_of_another():
    save_profile(user_profile("chip"), {"Q4_0/gone": CHEAP, "Q8_0/kept": CHEAP}, {})
    save_profile(user_profile("chip"), PREFERS_LAST, {})
    assert load_cost_model("avx2", "chip").costs == PREFERS_LAST | {"Q8_0/kept": CHEAP}


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe",
        b"[]",
        b'{"version": 1, "costs": {"Q4_0/8x1": [1, 2',
        b'{"version": 1, "costs": {"Q4_0/8x1": [1, 2]}}',
        b'{"version": 1, "costs": {"Q4_0/8x1": [NaN, 0, 0, 0, 0]}}',
        b'{"version": 1, "costs": {"Q4_0/an older kernel": [1, 0, 0, 0, 0]}}',
        json.dumps({"version": 99, "costs": PREFERS_LAST}).encode(),
    ],
)
def test_a_stale_or_damaged_profile_is_ignored_with_a_note(content):
    user_profile("chip").parent.mkdir()
    user_profile("chip").write_bytes(content)
    with pytest.warns(UserWarning, match="minillm tune"):
        assert picked_for_one_token().nr == 1
