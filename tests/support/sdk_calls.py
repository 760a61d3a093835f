"""A program: makes so many calls at once through the official SDKs, none of which may retry, and prints how each ended.

Run it as `python -m tests.support.sdk_calls URL MODEL COUNT`.
"""

import asyncio
import json
import sys
from itertools import cycle, islice

import anthropic
import ollama
import openai

MESSAGES = [{"role": "user", "content": "Say hello."}]


async def main(url, model, count):
    native = ollama.AsyncClient(url)
    chats = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="ollama", max_retries=0).chat.completions
    messages = anthropic.AsyncAnthropic(base_url=url, api_key="ollama", max_retries=0).messages
    asked = {"model": model, "messages": MESSAGES}

    async def ollama_whole():
        return (await native.chat(**asked, options={"num_predict": 2})).done

    async def ollama_stream():
        return [part async for part in await native.chat(**asked, options={"num_predict": 2}, stream=True)][-1].done

    async def openai_whole():
        return (await chats.create(**asked, max_tokens=2)).choices[0].finish_reason

    async def openai_stream():
        parts = [part async for part in await chats.create(**asked, max_tokens=2, stream=True)]
        return parts[-1].choices[0].finish_reason

    async def anthropic_stream():
        async with messages.stream(**asked, max_tokens=2) as stream:
            return (await stream.get_final_message()).stop_reason

    calls = islice(cycle((ollama_whole, ollama_stream, openai_whole, openai_stream, anthropic_stream)), int(count))
    endings = await asyncio.gather(*(call() for call in calls), return_exceptions=True)
    print(json.dumps([repr(ending) if isinstance(ending, Exception) else bool(ending) for ending in endings]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
