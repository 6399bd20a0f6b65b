import numpy as np
import pytest

import minillm
from tests.models import tiny_model
from tests.talk import engine_of

IDS = np.random.default_rng(0).integers(0, 512, 40).tolist()


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def model(request, tmp_path_factory):
    with minillm.load(tiny_model(tmp_path_factory.mktemp("model"), request.param), backend="cpu", context=48) as model:
        yield model


def test_calls_append_and_long_ones_are_split(model, monkeypatch):
    whole = model.session().eval(IDS, all_logits=True)
    assert whole.shape == (40, 512) and whole.dtype == np.float32
    monkeypatch.setattr(engine_of(model), "batch", 7)
    session = model.session()
    assert np.array_equal(session.eval(np.array(IDS[:17])), whole[16])
    assert np.array_equal(session.eval(IDS[17:], all_logits=True), whole[17:])
    assert session.tokens == tuple(IDS)


def test_rewind_forgets_what_came_after(model):
    session = model.session()
    session.eval(IDS[:10] + IDS[::-2])
    session.rewind(10)
    assert np.array_equal(session.eval(IDS[10:], all_logits=True), model.session().eval(IDS, all_logits=True)[10:])


def test_an_interrupted_call_appends_nothing(model, monkeypatch):
    session, step = model.session(), engine_of(model).step
    session.eval(IDS[:10])

    def interrupted(spans, keep):
        step(spans, keep)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine_of(model), "step", interrupted)
        session.eval(IDS[:5])
    assert np.array_equal(session.eval(IDS[10:]), model.session().eval(IDS))


@pytest.mark.parametrize(
    ("ids", "cause"),
    [([], "no tokens"), ([512], "0 to 511"), ([-1], "0 to 511"), ([1.0], "whole"), ([1] * 48, "49 tokens .* 48")],
)
def test_bad_tokens_are_refused(model, ids, cause):
    session = model.session()
    session.eval([1])
    with pytest.raises(minillm.InputError, match=cause):
        session.eval(ids)
    assert session.tokens == (1,)


def test_nan_logits_stop_with_an_error(tmp_path):
    head = np.ones((512, 64), np.float32)
    head[300, 5] = np.nan
    with minillm.load(tiny_model(tmp_path, tensors={"output.weight": head}), backend="cpu") as model:
        with pytest.raises(minillm.BackendError, match="NaN"):
            model.session().eval([1, 2])
        with pytest.raises(minillm.BackendError, match="NaN"):
            list(model.generate("a"))
