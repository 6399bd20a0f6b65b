"""The jobs of `check_agents.py`, which runs this where the frameworks are installed and minillm is not.

Each is written as its framework's manual would have it. The answer is known only to the tool, so a job passes only if
the call, its result and the typed answer all got through.
"""

import asyncio
import sys
import traceback
from functools import partial
from importlib.metadata import version

import agents
import instructor
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

MODEL = "granite"
CITY = "San Fernando del Valle de Catamarca"  # several tokens, so that its call streams in pieces
QUESTION = f"What is the temperature in {CITY}?"
GREEDY = {"temperature": 0, "max_tokens": 200}
asked: list[str] = []


class Weather(BaseModel):
    """The weather in a city."""

    city: str
    degrees: int


class Person(BaseModel):
    """A person."""

    name: str
    age: int
    hobbies: list[str]


class Hobbies(BaseModel):
    """A person's hobbies."""

    hobbies: set[str]


def get_temperature(city: str) -> str:
    """Get the current temperature in a city.

    Args:
        city: The name of the city.
    """
    asked.append(city)
    return f"It is 17 degrees in {city}."


def judge(answer: Weather, pieces: int) -> str:
    assert (asked, answer) == ([CITY], Weather(city=CITY, degrees=17)), (asked, answer)
    assert pieces > 1, "the arguments came in one piece"
    return f"{answer!r}, with arguments in {pieces} pieces"


async def openai_agents(model_class: type) -> str:
    agent = agents.Agent(
        name="Forecaster",
        model=model_class(MODEL, openai.AsyncOpenAI()),
        model_settings=agents.ModelSettings(**GREEDY),
        tools=[agents.function_tool(get_temperature)],
        output_type=Weather,
    )
    run = agents.Runner.run_streamed(agent, QUESTION, max_turns=4)
    kinds = [event.data.type async for event in run.stream_events() if event.type == "raw_response_event"]
    return judge(run.final_output, kinds.count("response.function_call_arguments.delta"))


async def pydantic_agent(provider: str, output: object) -> str:
    pieces = []

    async def watch(_context, events):
        pieces.extend(
            [each async for each in events if isinstance(getattr(each, "delta", None), pydantic_ai.ToolCallPartDelta)]
        )

    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[get_temperature], output_type=output, model_settings=GREEDY)
    result = await agent.run(QUESTION, event_stream_handler=watch)
    return judge(result.output, 1 + len(pieces))  # the first comes with the call's start


async def instructor_partial() -> str:
    """Its typed output is a forced call."""
    client = instructor.from_openai(openai.AsyncOpenAI())
    messages = [{"role": "user", "content": "Extract the person: Maria Lopez is 34. Her hobbies are chess and rowing."}]
    partials = client.create_partial(model=MODEL, response_model=Person, messages=messages, **GREEDY)
    states = [each.model_dump() async for each in partials]
    person, steps = Person(**states[-1]), len({repr(each) for each in states})
    assert person == Person(name="Maria Lopez", age=34, hobbies=["chess", "rowing"]), person
    assert steps > 2, f"only {steps} partial objects"
    whole = await client.create(model=MODEL, response_model=Hobbies, messages=messages, **GREEDY)
    assert whole.hobbies == {"chess", "rowing"}, whole
    return f"{person!r}, in {steps} partial objects"


async def langchain_agent(strategy: type, **options: bool) -> str:
    agent = create_agent(
        ChatOpenAI(model=MODEL, **GREEDY, **options), [get_temperature], response_format=strategy(Weather)
    )
    question, pieces = {"messages": [{"role": "user", "content": QUESTION}]}, 0
    async for mode, item in agent.astream(question, {"recursion_limit": 8}, stream_mode=["messages", "values"]):
        if mode == "values":
            state = item
        else:
            pieces += len(getattr(item[0], "tool_call_chunks", ()))
    return judge(state["structured_response"], pieces)


JOBS = {
    "openai-agents, Responses": partial(openai_agents, agents.OpenAIResponsesModel),
    "openai-agents, chat": partial(openai_agents, agents.OpenAIChatCompletionsModel),
    "pydantic-ai, chat": partial(pydantic_agent, "openai-chat", Weather),
    "pydantic-ai, Responses, native output": partial(
        pydantic_agent, "openai-responses", pydantic_ai.NativeOutput(Weather)
    ),
    "pydantic-ai, Messages": partial(pydantic_agent, "anthropic", Weather),
    "instructor, chat": instructor_partial,
    "LangChain, chat, native output": partial(langchain_agent, ProviderStrategy),
    "LangChain, Responses, native output": partial(langchain_agent, ProviderStrategy, use_responses_api=True),
    "LangChain, chat": partial(langchain_agent, ToolStrategy),
}


async def main(wanted: list[str]) -> int:
    agents.set_tracing_disabled(True)
    print(
        ", ".join(
            f"{name} {version(name)}" for name in ("openai-agents", "pydantic-ai-slim", "instructor", "langchain")
        )
    )
    jobs, failures = {name: job for name, job in JOBS.items() if any(part in name for part in wanted or [""])}, 0
    for name, job in jobs.items():
        asked.clear()
        try:
            print(f"ok      {name}: {await job()}", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED  {name}\n{traceback.format_exc(limit=-2)}", flush=True)
    return int(failures > 0 or not jobs)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:])))
