"""Small agents, and a simulated engine that notes what it is asked to generate."""

import functools

import anthropic
import openai

from rollq import EpisodeStream, Sampling
from rollq_worker.engines.sim.engine import SimEngine

SHORT = Sampling(max_tokens=5)


def user(text):
    return {"role": "user", "content": text}


@functools.cache
def _shared_sdk():
    # Making a client takes tens of milliseconds, and a copy takes none.
    return openai.AsyncOpenAI(base_url="http://127.0.0.1:1/v1", api_key="unused", timeout=120)


def sdk(base_url, **options):
    return _shared_sdk().with_options(base_url=base_url, **options)


def through_sdk(base_url, **options):
    """A stand-in for `episode.chat` that goes through the official client."""

    async def chat(messages, **fields):
        completion = await sdk(base_url, **options).chat.completions.create(model="any", messages=messages, **fields)
        return completion.choices[0].message.model_dump(exclude_none=True)

    return chat


@functools.cache
def _shared_anthropic():
    return anthropic.AsyncAnthropic(base_url="http://127.0.0.1:1", api_key="unused", timeout=120)


def anthropic_sdk(base_url, **options):
    return _shared_anthropic().with_options(base_url=base_url.removesuffix("/v1"), **options)


DIALECTS = ("chat", "completions", "responses", "messages")


def in_dialect(dialect, base_url, *, stream=False, model="policy", length=1000, fields=None, **options):
    """The same for plain text in any dialect. A completion's prompt is written as the simulated template would."""
    api, fields = sdk(base_url, **options), {"model": model, **(fields or {})}

    async def chat(messages):
        if not stream:
            completion = await api.chat.completions.create(messages=messages, max_tokens=length, **fields)
            return completion.choices[0].message.content
        chunks = await api.chat.completions.create(messages=messages, max_tokens=length, stream=True, **fields)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def completions(messages):
        prompt = transcript(messages) + "\nassistant: "
        answer = await api.completions.create(prompt=prompt, max_tokens=length, stream=stream, **fields)
        return "".join([chunk.choices[0].text async for chunk in answer]) if stream else answer.choices[0].text

    async def responses(messages):
        if not stream:
            return (await api.responses.create(input=messages, max_output_tokens=length, **fields)).output_text
        async with api.responses.stream(input=messages, max_output_tokens=length, **fields) as events:
            return (await events.get_final_response()).output_text

    async def messages(messages):
        route = anthropic_sdk(base_url, **options).messages
        if not stream:
            blocks = (await route.create(messages=messages, max_tokens=length, **fields)).content
            return "".join(block.text for block in blocks if block.type == "text")
        async with route.stream(messages=messages, max_tokens=length, **fields) as events:
            return await events.get_final_text()

    async def ask(history):
        text = await dict(zip(DIALECTS, (chat, completions, responses, messages), strict=True))[dialect](history)
        return {"role": "assistant", "content": text}

    return ask


async def only_episode(client, solve, **options):
    (((episode,),),) = [groups async for groups in stream_of(client, [0], solve, group_size=1, **options)]
    return episode


async def converse(chat, task, turns=3, between=None):
    messages = [user(f"task {task}")]
    for turn in range(turns):
        messages += [await chat(messages), user(f"go on {turn}")]
        if between:
            await between(turn)
    return messages[:-1]


def stream_of(client, tasks, solve, **options):
    defaults = {"group_size": 2, "batch_size": 1, "max_staleness": 0, "sampling": SHORT, "timeout": 60}
    return EpisodeStream(client, tasks, solve, **defaults | options)


def text_of(token_ids):
    return bytes(token_ids.tolist()).decode()


def transcript(messages):
    """As the simulated engine's template writes a conversation that ends with a reply."""
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages)


def counting_engine():
    class Engine(SimEngine):
        requests = []  # noqa: RUF012

        async def start(self, request):
            if request.text:
                self.requests.append(request)
            return await super().start(request)

    return Engine
