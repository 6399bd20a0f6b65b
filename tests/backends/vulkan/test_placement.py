"""Splitting a model between the GPU and the CPU, choosing between them, and losing the GPU."""

import json

import numpy as np
import pytest

import minillm
from minillm import backends
from minillm.backends.placement import race
from minillm.backends.reference import ReferenceBackend
from minillm.backends.spans import Span
from minillm.errors import BackendError, InputError
from tests.backends.vulkan.compare import error
from tests.backends.vulkan.test_backend import pretend  # noqa: F401
from tests.backends.vulkan.test_models import ERROR, tiny_program
from tests.commands.conftest import command  # noqa: F401
from tests.models import tiny_model
from tests.talk import LETTERS, runtime_of


def story(engine):
    a, b = engine.new_state(), engine.new_state()
    yield engine.step([Span(a, 0, range(12), 2)])
    snapshot = a.snapshot()
    yield engine.step([Span(b, 0, range(50, 53), 0), Span(a, 12, [7, 8], 1)])
    b.copy_cache(a, 12)
    b.restore(snapshot)
    yield engine.step([Span(b, 12, [4], 1)])


@pytest.mark.parametrize(
    "family", ["llama", "gemma4", "qwen35moe", "lfm2", pytest.param("deepseek2", marks=pytest.mark.exhaustive)]
)
def test_every_split_agrees_with_the_reference(vulkan, tmp_path, family):
    program = tiny_program(tmp_path, family)
    expected, total = np.concatenate([*story(ReferenceBackend().bind(program, 32))]), len(program.layers)
    for count in range(total + 1):
        backend, engine = backends.bind(program, 32, "vulkan", threads=1, gpu_layers=count)
        assert error(np.concatenate([*story(engine)]), expected) <= ERROR
        assert (backend.name == "cpu", f"{count} of {total}" in backend.description) == (count == 0, 0 < count < total)
    first, second = program.split(1)
    assert {each.name.split(".")[1] for each in first.matrices if each.name.startswith("blk")} == {"0"}
    assert len(first.matrices) + len(second.matrices) == len(program.matrices)


def test_by_default_as_many_layers_go_as_fit_with_their_cache(package, pretend, tmp_path):  # noqa: F811
    program, needed = tiny_program(tmp_path, "llama", layers=5), vars(package.backend)["_bytes"]
    pretend({"kind": "discrete GPU", "memory_bytes": needed(program.split(2)[1], 512) + 1, "extensions": frozenset()})
    with pytest.warns(UserWarning, match="only 3 of 5 layers"):
        backends.bind(program, 512, "vulkan", threads=1)
    with pytest.warns(UserWarning, match="only 2 of 5 layers"):
        backends.bind(program, 600, "vulkan", threads=1)
    with pytest.raises(BackendError, match="MiB of GPU memory"):
        backends.bind(program, 512, "vulkan", gpu_layers=4)
    with pytest.raises(InputError, match="-ngl"):
        backends.bind(program, 512, "cpu", gpu_layers=4)


def test_auto_takes_whichever_measures_faster_and_remembers(pretend, tmp_path, monkeypatch, command):  # noqa: F811
    pretend({"kind": "integrated GPU"})
    path, remembered = tiny_model(tmp_path), minillm.storage.cache_folder() / "speeds"
    for old in remembered.glob("*"):
        old.unlink()
    monkeypatch.setattr(race, "_SAMPLE_BYTES", 1)
    assert runtime_of(minillm.load(path)).backend.name == "cpu"  # a software driver is far the slower
    gpu, cpu = json.loads(command("inspect", path, "-o", "json").out)["speeds"]
    assert (cpu["device"], cpu["chosen"], gpu["chosen"]) == ("CPU", True, False)
    assert gpu["generation"] < cpu["generation"]
    (stored,) = remembered.glob("*")
    stored.write_text(json.dumps([[900, 90], [100, 10]]))
    monkeypatch.setattr(race, "_measure", None)
    assert runtime_of(minillm.load(path)).backend.name == "vulkan"
    assert "900 tokens/s on prompts, and 90.0 generating (auto takes this)" in command("inspect", path).out


def test_a_slow_device_is_given_no_long_work(monkeypatch, tmp_path):
    clock = [0.0]

    class Slow(ReferenceBackend):
        def bind(self, program, context):
            engine = super().bind(program, context)
            engine.step = lambda spans: clock.append(clock[-1] + cost * (1 + len(spans[0].tokens)))
            return engine

    monkeypatch.setattr(race, "perf_counter", lambda: clock[-1])
    for cost in (1e-5, 1e-3, 0.01, 0.2):
        clock[:] = [0.0]
        assert vars(race)["_measure"](Slow(), tiny_program(tmp_path, "llama"), 1).generation == pytest.approx(
            0.5 / cost
        )
        assert clock[-1] <= 1.5


@pytest.fixture
def lose(package, vulkan, monkeypatch):
    """Makes the device fail from its nth submission on, as a reset does."""
    real, left = package.device.vk.lib, [np.inf]

    class Failing:
        def __getattr__(self, name):
            left[0] -= name == "vkQueueSubmit"
            return (lambda *_: -4) if name == "vkQueueSubmit" and left[0] < 0 else getattr(real, name)

    def after(count):
        left[0] = count
        for device in devices:
            device.failure = None

    devices, submit = set(), package.device.Device.submit
    monkeypatch.setattr(package.device.Device, "submit", lambda self, work: devices.add(self) or submit(self, work))
    monkeypatch.setattr(package.device.vk, "lib", Failing())
    monkeypatch.setattr(package.device.open_device, "cache_clear", lambda: None)  # the real device is not lost
    yield after
    after(np.inf)


@pytest.mark.parametrize("layers", [1, 99])
def test_under_auto_the_cpu_goes_on_wherever_the_device_is_lost(pretend, lose, tmp_path, layers):  # noqa: F811
    pretend({"kind": "discrete GPU"})
    path = tiny_model(tmp_path, "qwen35")

    def work(model):
        session, options = model.session(), {"max_tokens": 3, "logprobs": 0, "logit_bias": {300: 100}}
        logits = [session.eval(range(12)), session.eval([7, 8])]
        answers = model.generate_batch([[*range(20)], [*range(20), 9]], **options)
        logits.append(session.eval([4]))
        return np.array(logits), np.array([[each.logprob for each in answer.logprobs] for answer in answers])

    expected = work(minillm.load(path, backend="reference"))
    work(minillm.load(path, threads=1, gpu_layers=layers))  # so that every kernel is checked
    for count in range(6):
        lose(np.inf)
        model = minillm.load(path, threads=1, gpu_layers=layers)
        lose(count)
        with pytest.warns(UserWarning, match="using the CPU, because the GPU was lost"):
            assert max(map(error, work(model), expected)) <= ERROR
        assert (runtime_of(model).backend.name, runtime_of(model).failure) == ("cpu", None)


def test_an_embedding_goes_on_too(pretend, lose, tmp_path):  # noqa: F811
    pretend({"kind": "discrete GPU"})
    model = minillm.load(tiny_model(tmp_path, "bert"), threads=1, gpu_layers=-1)
    expected = model.embed(["a cat", "b"])
    lose(0)
    with pytest.warns(UserWarning, match="using the CPU"):
        assert error(model.embed(["a cat", "b"]), expected) <= ERROR


def test_a_chosen_device_that_is_lost_gives_an_error_and_fails_its_health(lose, tmp_path):
    model = minillm.load(tiny_model(tmp_path), backend="vulkan")
    answer = model.generate("a", max_tokens=9, logit_bias=LETTERS)
    next(answer)
    lose(0)
    with pytest.raises(BackendError, match="the GPU was lost"):
        list(answer)
    assert "was lost" in runtime_of(model).failure
