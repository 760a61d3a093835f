"""Small real models that can be continued, and two that must not be. None of them has qwen3's weights or template."""

import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import ollama

from tests.support.real_ollama import MODEL, OTHER_MODEL, one_at_a_time

PLAIN, QUANTIZED = "goes-on:latest", "goes-on-q8:latest"
THINKER, CALLER = "thinker:latest", "caller:latest"
WRONG_TOKENIZER, CLOSES_TURN = "wrong-tokenizer:latest", "closes-turn:latest"
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


def _turns(*pairs):
    return "".join(
        f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n{said}<|im_end|>\n" for asked, said in pairs
    )


def _template(examples="", thinking="", calls=""):
    """A turn is closed only by the next one, so a last assistant message stays open."""
    return (
        f"{examples}"
        '{{ $role := "" }}{{ range .Messages }}{{ if $role }}<|im_end|>\n{{ end }}{{ $role = .Role }}'
        f"<|im_start|>{{{{ .Role }}}}\n{thinking}{{{{ .Content }}}}{calls}{{{{ end }}}}"
        '{{ if ne $role "assistant" }}<|im_end|>\n<|im_start|>assistant\n{{ end }}'
    )


def _thought(about, fact, answer):
    return f"<think>\nThis is a question about {about}. I know that {fact}.\n</think>\n\n{answer}"


def _call(city):
    call = f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}'
    return f"I will look up the weather in {city} for you now.\n<tool_call>\n{call}\n</tool_call>"


_THINKS = _template(
    _turns(
        (
            "Why does ice float?",
            _thought("ice", "ice is less dense than water", "Ice floats because it is less dense."),
        ),
        ("Why do cats purr?", _thought("cats", "cats purr when they are calm", "Cats purr because they are content.")),
        ("Why is snow white?", _thought("snow", "snow scatters all light", "Snow is white because it scatters light.")),
    ),
    thinking="{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}",
)
_CALLS = _template(
    "{{ if .Tools }}"
    + _turns(*((f"Weather in {city}?", _call(city)) for city in ("Oslo", "Lima", "Cairo")))
    + "{{ end }}",
    calls='{{ if .ToolCalls }}<tool_call>\n{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", '
    '"arguments": {{ .Function.Arguments }}}\n{{ end }}</tool_call>{{ end }}',
)
_PARAMETERS = {"stop": ["<|im_end|>"], "temperature": 0, "repeat_penalty": 1, "num_thread": 1}


def make(real):
    """Ollama's import names the wrong pre-tokenizer for SmolLM2, so the right ones are made from a mended copy."""
    with one_at_a_time():
        _make(real)


def _make(real):
    client = ollama.Client(real.url)
    if CLOSES_TURN in {model.model for model in client.list().models}:
        return

    def create(name, **recipe):
        client.create(name, **recipe)
        time.sleep(1)  # Ollama lists the models of one second in random order

    for name, source in ((PLAIN, MODEL), (QUANTIZED, OTHER_MODEL)):
        with TemporaryDirectory() as folder:
            mend = sys.executable, "-m", "gguf.scripts.gguf_new_metadata", "--force", "--pre-tokenizer", "smollm"
            subprocess.run([*mend, real.weights_file(source), f"{folder}/m.gguf"], check=True, capture_output=True)
            files = {"m.gguf": client.create_blob(f"{folder}/m.gguf")}
        create(name, files=files, template=_template(), parameters=_PARAMETERS)
    create(THINKER, from_=QUANTIZED, template=_THINKS)
    create(CALLER, from_=QUANTIZED, template=_CALLS)
    create(WRONG_TOKENIZER, from_=OTHER_MODEL, template=_template(), parameters=_PARAMETERS)
    create(CLOSES_TURN, from_=QUANTIZED, template=client.show(MODEL).template)
