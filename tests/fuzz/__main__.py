"""`./run fuzz NAME [libFuzzer's flags]` fuzzes one parser, and stops at the first finding.

A harness is a module with `check(data)`, `seeds()` and the `WORDS` of its dictionary. The corpus, and any input that
fails, are kept in build/fuzz/NAME. Name such a file in place of the flags to run it again.
"""

import re
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from random import Random

import atheris

LIMITS = ["-max_total_time=600", "-rss_limit_mb=512", "-malloc_limit_mb=128", "-timeout=5", "-max_len=4096"]
VALUES = [b"null", b"true", b"[]", b"[1]", b"{}", b'""', b'"\\ud800"', b"0", b"-1", b"0.5", b"1e999", b"9" * 400]
PARTS = [re.compile(part) for part in (rb'"[^"]*"|[\w.]+', rb'(?<=:) ?(?:"[^"]*"|[\w.]+)', rb"\{[^{}]*}|\[[^][]*]")]


def mutate(words, data, most_bytes, seed):
    """libFuzzer's own mutations seldom leave JSON or YAML valid, so every other one works on whole names and values."""
    dice = Random(seed)
    parts = list(dice.choice(PARTS).finditer(data))
    if not parts or dice.random() < 0.5:
        return atheris.Mutate(data, most_bytes)
    part = dice.choice(parts)
    rest = data[dice.choice(part.span()) :]  # with the part, or without it
    return (data[: part.start()] + dice.choice(dice.choice([words, VALUES])) + rest)[:most_bytes]


def main(name, *flags):
    with atheris.instrument_imports(include=["sidecar", "yaml"]):
        harness = import_module(f"tests.fuzz.{name}")
    folder = Path("build/fuzz", name)
    corpus, dictionary = folder / "corpus", folder / "dictionary"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(harness.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    dictionary.write_text("".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in harness.WORDS))
    inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]
    places = [f"-dict={dictionary}", f"-artifact_prefix={folder}/"]
    arguments = [name, *LIMITS, *places, "-print_final_stats=1", *flags, *inputs]
    atheris.Setup(arguments, harness.check, custom_mutator=partial(mutate, harness.WORDS))
    atheris.Fuzz()


main(*sys.argv[1:])
