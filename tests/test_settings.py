import dataclasses
import math

import pytest

from minillm import InputError, Options
from minillm.runtime.settings import Settings, file_settings


def test_every_option_is_a_setting():
    assert {*Options.__annotations__, "prompt_logprobs", "structure", "required"} == {
        f.name for f in dataclasses.fields(Settings)
    }


def test_flags_replace_the_file_which_replaces_the_defaults():
    settings = file_settings({"general.sampling.temp": 0.25, "general.sampling.top_k": 7})
    settings = settings.updated({"top_k": 3, "temperature": None})
    assert (settings.temperature, settings.top_k, settings.top_p) == (0.25, 3, 0.95)


@pytest.mark.parametrize(
    ("key", "value", "option"),
    [("temp", "hot", "temperature"), ("top_p", 7.0, "top_p"), ("mirostat", 2, "temperature")],
)
def test_a_files_unusable_setting_is_refused_until_the_caller_chooses(key, value, option):
    metadata = {f"general.sampling.{key}": value}
    with pytest.raises(InputError, match=f"general.sampling.{key}.*give .*{option}"):
        file_settings(metadata).updated({"seed": 1, option: None})
    chosen = Settings().updated({option: 0.5})
    assert file_settings(metadata).updated({option: 0.5}) == chosen
    assert file_settings(metadata).with_defaults({option: 0.5}).updated({}) == chosen


def test_a_sampler_that_the_file_turns_off_is_no_obstacle():
    assert file_settings({"general.sampling.mirostat": 0, "general.sampling.typical_p": 1.0}).updated({}) == Settings()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_k": 1.5}, "top_k"),
        ({"top_p": 2}, "top_p"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": ""}, "stop"),
        ({"stop": ["x" * 5000]}, "stop"),
        ({"stop": 5}, "stop"),
        ({"grammar": 5}, "grammar"),
        ({"logit_bias": [1]}, "logit_bias"),
        ({"logit_bias": {1: "a"}}, "logit_bias"),
        ({"logit_bias": {1: math.nan}}, "logit_bias"),
        ({"json_schema": {}, "grammar": "x"}, "not both"),
        ({"json_schema": {}, "stop": "}"}, "cut structured output short"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        Settings().updated(options)


def test_a_misspelt_option_is_not_ignored():
    with pytest.raises(TypeError, match="temprature"):
        Settings().updated({"temprature": 1})
