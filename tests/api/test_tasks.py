"""`await` and `async for`."""

import asyncio
import gc
import threading
import weakref

import pytest

import minillm
from minillm.api import tasks
from minillm.runtime.runtime import Runtime
from minillm.text.chat.template import ChatTemplate
from tests.talk import LETTERS, engine_of, record_steps, runtime_of, user

ENDLESS = {"seed": 1, "logit_bias": LETTERS, "speculate": False}
OPTIONS = ENDLESS | {"max_tokens": 20}


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def join_driver():
    for thread in threading.enumerate():
        if thread.name == "minillm-tasks":
            thread.join(60)
            assert not thread.is_alive()


async def read(answer):
    pieces = []
    async for piece in answer:
        pieces.append(piece)
        await asyncio.sleep(0)
    return "".join(pieces)


def test_both_forms_give_the_plain_answer(model):
    async def main():
        messages = user("Hi")
        answer = model.chat(messages, **OPTIONS)
        messages[0]["content"] = "changed before it was read"
        first = await anext(answer)
        assert await answer is answer and answer.finish_reason == "length" and answer.text.startswith(first)
        typed = await model.chat("Hi", response_format=bool)
        return answer.text, await read(model.chat("Hi", **OPTIONS)), type(typed.parsed)

    assert run(main()) == (str(model.chat("Hi", **OPTIONS)),) * 2 + (bool,)


def test_nothing_slow_runs_on_the_loops_thread(model, monkeypatch):
    threads = {}
    for owner, name in ((ChatTemplate, "encode"), (Runtime, "request"), (type(engine_of(model)), "step")):
        method = getattr(owner, name)

        def recording(*arguments, name=name, method=method, **options):
            threads.setdefault(name, set()).add(threading.current_thread())
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, recording)

    async def main():
        await model.chat("Hi", response_format=bool)
        await read(model.generate("Hi", **OPTIONS))

    run(main())
    assert len(threads) == 3 and threading.current_thread() not in set.union(*threads.values())


@pytest.mark.parametrize("streaming", [False, True])
def test_tasks_share_steps_up_to_a_bound(model, monkeypatch, streaming):
    monkeypatch.setattr(tasks, "_MOST", 12)
    prompts = [f"question {number}" for number in range(15)]
    alone, answers = [str(model.chat(each, **OPTIONS)) for each in prompts], [model.chat(p, **OPTIONS) for p in prompts]
    steps, step, all_waiting = record_steps(model), engine_of(model).step, threading.Event()
    engine_of(model).step = lambda spans, keep: all_waiting.wait(60) and step(spans, keep)

    async def main():
        asyncio.get_running_loop().call_later(0.05, all_waiting.set)
        return await asyncio.gather(*(map(read, answers) if streaming else answers))

    assert [*map(str, run(main()))] == alone
    assert max(map(len, steps)) == 12 and len(steps) < 15 * 20 / 2


@pytest.mark.parametrize("where", ["await", "read", "between reads"])
def test_cancelling_a_task_frees_its_slot(model, where):
    answer, slots, begun = model.chat("Hi", **ENDLESS), runtime_of(model).scheduler.slots, asyncio.Event()

    async def use():
        await anext(answer)
        begun.set()
        await {"await": lambda: answer, "read": lambda: read(answer), "between reads": asyncio.Event().wait}[where]()

    async def main():
        task = asyncio.create_task(use())
        await begun.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and answer.finish_reason == "cancelled"
        await model.chat("Another", **OPTIONS)

    run(main())
    join_driver()
    assert runtime_of(answer) not in slots.held


def test_an_answer_that_nobody_reads_stops_and_is_freed(model):
    async def main():
        async for _ in (answer := model.chat("Hi", **ENDLESS)):
            break
        await asyncio.to_thread(join_driver)
        assert len(answer.tokens) <= 4 and answer.finish_reason is None
        return weakref.ref(runtime_of(answer))

    request = run(main())
    gc.collect()
    assert request() is None


def test_errors_reach_the_task(path):
    async def main():
        with minillm.load(path, backend="cpu", threads=1) as model:
            with pytest.raises(minillm.ContextError):
                await model.chat("q 9 " * 3000)
            closed = model.chat("Hi", **ENDLESS)
            closed.close()
            assert await read(closed) == "" and closed.finish_reason == "cancelled"
            await anext(answer := model.chat("Hi", **ENDLESS))
        with pytest.raises(minillm.InputError, match="closed"):
            await read(answer)
        with pytest.raises(minillm.InputError, match="closed"):
            await answer

    run(main())
