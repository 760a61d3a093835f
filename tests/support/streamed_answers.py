"""One question, streamed through each official client, and what that client makes of the answer."""

import json
from typing import NamedTuple

import anthropic
import ollama
import openai

from tests.support.continuing_models import WEATHER


class Asked(NamedTuple):
    model: str
    prompt: str
    cap: int
    has_tool: bool = False
    last_system: str = ""  # a message after the user's, as Claude Code sends one

    @property
    def messages(self):
        system = [{"role": "system", "content": self.last_system}] * bool(self.last_system)
        return [{"role": "user", "content": self.prompt}, *system]


class Answer(NamedTuple):
    thinking: str
    text: str
    calls: list
    prompt_tokens: int
    output_tokens: int
    ending: str


def ollama_chat(url, asked, headers):
    tools = [{"type": "function", "function": WEATHER}] * asked.has_tool
    with ollama.Client(url, headers=headers) as client:
        parts = list(
            client.chat(asked.model, asked.messages, tools=tools, stream=True, options={"num_predict": asked.cap})
        )
    (last,) = (part for part in parts if part.done)
    return Answer(
        "".join(part.message.thinking or "" for part in parts),
        "".join(part.message.content or "" for part in parts),
        [(call.function.name, call.function.arguments) for part in parts for call in part.message.tool_calls or ()],
        last.prompt_eval_count,
        last.eval_count,
        last.done_reason,
    )


def ollama_raw(url, asked, headers):
    with ollama.Client(url, headers=headers) as client:
        parts = list(
            client.generate(asked.model, asked.prompt, raw=True, stream=True, options={"num_predict": asked.cap})
        )
    last = parts[-1]
    return Answer(
        "", "".join(part.response for part in parts), [], last.prompt_eval_count, last.eval_count, last.done_reason
    )


def openai_chat(url, asked, headers):
    tools = [{"type": "function", "function": WEATHER}] * asked.has_tool
    settings = {"max_tokens": asked.cap, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", default_headers=headers, max_retries=0) as client:
        chunks = list(
            client.chat.completions.create(model=asked.model, messages=asked.messages, tools=tools, **settings)
        )
    assert len({chunk.id for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk.choices]
    calls = [call.function for choice in choices for call in choice.delta.tool_calls or ()]
    (ending,) = (choice.finish_reason for choice in choices if choice.finish_reason)
    return Answer(
        "".join(getattr(choice.delta, "reasoning", "") for choice in choices),
        "".join(choice.delta.content or "" for choice in choices),
        [(call.name, json.loads(call.arguments)) for call in calls],
        chunks[-1].usage.prompt_tokens,
        chunks[-1].usage.completion_tokens,
        ending,
    )


def openai_responses(url, asked, headers):
    settings = {"max_output_tokens": asked.cap, "temperature": 0, "stream": True}
    tools = [{"type": "function", **WEATHER}] * asked.has_tool
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", default_headers=headers, max_retries=0) as client:
        events = list(client.responses.create(model=asked.model, input=asked.prompt, tools=tools, **settings))
    whole = events[-1].response
    assert whole.id == events[0].response.id
    return Answer(
        "".join(event.delta for event in events if event.type == "response.reasoning_summary_text.delta"),
        "".join(event.delta for event in events if event.type == "response.output_text.delta"),
        [(item.name, json.loads(item.arguments)) for item in whole.output if item.type == "function_call"],
        whole.usage.input_tokens,
        whole.usage.output_tokens,
        whole.status,
    )


def anthropic_messages(url, asked, headers):
    tools = [{"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}] * asked.has_tool
    with (
        anthropic.Anthropic(base_url=url, api_key="none", default_headers=headers, max_retries=0) as client,
        client.messages.stream(model=asked.model, messages=asked.messages, max_tokens=asked.cap, tools=tools) as stream,
    ):
        whole = stream.get_final_message()
    return Answer(
        "".join(block.thinking for block in whole.content if block.type == "thinking"),
        "".join(block.text for block in whole.content if block.type == "text"),
        [(block.name, block.input) for block in whole.content if block.type == "tool_use"],
        whole.usage.input_tokens,
        whole.usage.output_tokens,
        whole.stop_reason,
    )
