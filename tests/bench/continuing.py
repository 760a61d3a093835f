"""How often a paused answer has the very words of an uninterrupted one, on a real Ollama at temperature 0.

./run bench continuing [--prompts N] [--seed SEED] [--control]

Each answer is paused once or twice at random, and another prompt runs in each pause. The control leaves the sidecar
out: Ollama alone is given the beginning of its own answer, and asked to go on.
"""

import argparse
import asyncio
import random

import ollama

from tests.bench import peers
from tests.support import continuing_models as models
from tests.support.process import chat, user
from tests.support.real_ollama import RealOllama
from tests.support.stalling import Stalling
from tests.support.streamed_answers import Asked, ollama_chat

WEIGHTS = {"F16": models.PLAIN, "Q8_0": models.QUANTIZED}
TOKENS = 32
AT_ONCE = 4  # Ollamas, since each pause begins with the person's two seconds of patience
TASKS = ["Write a paragraph about", "Write a Python class for", "Give indented JSON that describes", "List facts about"]
TASKS += ["Write a poem about", "Explain to a child", "Write a shell script for", "请用中文描述"]
KINDS = "an old,a broken,a tiny,a famous,a modern,a secret,a noisy,a frozen".split(",")  # noqa: SIM905
THINGS = "bridge library queue garden ship clock market robot river kitchen engine map school tower".split()  # noqa: SIM905


async def compare(model, prompts, dice):
    """For each prompt, whether the text is the same and whether the counts are too; and how many were continued."""
    results = []
    with RealOllama() as real:
        async with Stalling(real.url) as stalling, peers.sidecar(stalling.url, "queue: {slots: 1}") as sidecar:
            await sidecar.post(chat(2, model=model, stream=True))
            await sidecar.logged("a model's answers can be paused")
            for prompt in prompts:
                asked = Asked(model, prompt, TOKENS)
                direct = await asyncio.to_thread(ollama_chat, real.url, asked, {})
                pieces = max(1, direct.output_tokens // 4)
                stalling.stall_after = [dice.randint(1, pieces) for _ in range(dice.randint(1, 2))]
                paused = await with_pauses(sidecar, stalling, asked)
                results.append((paused.text == direct.text, paused == direct))
    return results, len(sidecar.lines(continued=True))


async def with_pauses(sidecar, stalling, asked):
    answering = asyncio.create_task(asyncio.to_thread(ollama_chat, sidecar.url, asked, {"X-Priority": "background"}))
    while True:
        stalled = asyncio.create_task(stalling.stalled.get())
        await asyncio.wait([answering, stalled], return_when=asyncio.FIRST_COMPLETED)
        if answering.done():
            stalled.cancel()
            return answering.result()
        person = sidecar.send(chat(1, "Hello", asked.model), headers=user(f"person{random.random()}"))
        await asyncio.wait([person], timeout=20)
        stalled.result().set()  # in case it could not be paused
        await person


def goes_on_alike(url, model, prompt, dice):
    def pieces(tokens, *messages):
        with ollama.Client(url) as client:
            parts = client.chat(model, messages, stream=True, options={"num_predict": tokens})
            return [part.message.content for part in parts if part.message.content]

    question = {"role": "user", "content": prompt}
    whole = pieces(TOKENS, question)
    beginning = "".join(whole[: dice.randint(1, max(1, len(whole) // 2))])
    pieces(1, {"role": "user", "content": "Hello"})
    again = beginning + "".join(pieces(TOKENS, question, {"role": "assistant", "content": beginning}))
    return again.startswith("".join(whole))


async def main(prompts, seed, control):
    dice = random.Random(seed)
    texts = dice.sample([f"{task} {kind} {thing}." for task in TASKS for kind in KINDS for thing in THINGS], prompts)
    with RealOllama() as real:
        models.make(real)
        if control:
            for name, model in WEIGHTS.items():
                same = sum(goes_on_alike(real.url, model, text, dice) for text in texts)
                print(f"{name}: Ollama alone went on with the same text in {same} of {prompts}", flush=True)
            return

    async def row(name, model):
        parts = await asyncio.gather(*(compare(model, texts[n::AT_ONCE], dice) for n in range(AT_ONCE)))
        same_text, same_counts = map(sum, zip(*(result for results, _ in parts for result in results), strict=True))
        print(f"| {name} | {sum(continued for _, continued in parts)} | {same_text} | {same_counts} |", flush=True)

    print(f"Seed {seed}\n| Weights | Continued, of {prompts} | The same text | And the same counts |")
    for name, model in WEIGHTS.items():
        await row(name, model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--control", action="store_true")
    asyncio.run(main(**vars(parser.parse_args())))
