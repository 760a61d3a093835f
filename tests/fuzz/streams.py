"""What the harnesses of answers share. Bytes that JSON never has stand for what happens to a stream."""

import re

from sidecar.simulation.answers import shape_of
from sidecar.simulation.engine import Job

CUT = b"\1"  # between two chunks
LONG = b"\2"  # a long run of text, which the fuzzer would take too long to grow
STREAM_WORDS = [CUT, LONG, b"\n", b"\n\n", b"\r\n", b"data: ", b"data: [DONE]\n\n", b'{"error":"x"}', b"\\n", b"false"]


def chunks_of(data, long_run):
    return [chunk for chunk in data.replace(LONG, b"x" * long_run, 2).split(CUT) if chunk]


def shape(path, tokens=2):
    """The simulated Ollama's answer, to a prompt of 123 tokens."""
    return shape_of(path)(path, {"stream_options": {"include_usage": True}}, Job("a", "x" * 492, tokens))


def names_in(seeds):
    """Their short JSON strings, for a dictionary."""
    return sorted({name for seed in seeds for name in re.findall(rb'"[\w.]{1,50}"', seed)})
