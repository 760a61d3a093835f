"""Workloads for judging the forecast, shared by its test and its benchmark."""

import asyncio
from statistics import median


async def unlike_callers(world, dice, seconds=3000):
    """Bursts, a pool of workers and chats, each with sizes of its own that vary by half either way."""

    def ask(name, tokens, prompt_tokens, **options):
        prompt = dice.randbytes(round(2 * prompt_tokens * dice.uniform(0.5, 1.5))).hex()
        return world.send(name, round(tokens * dice.uniform(0.5, 1.5)), prompt, **options)

    async def bursts(name, tokens, prompt_tokens, size, every, **options):
        while (time := asyncio.get_running_loop().time()) < seconds:
            await asyncio.gather(*(ask(name, tokens, prompt_tokens, **options) for _ in range(dice.randint(1, size))))
            await asyncio.sleep(min(dice.expovariate(1 / every), seconds - time))

    await asyncio.gather(
        bursts("summaries", 30, 3000, 30, 150),
        bursts("essays", 400, 100, 8, 200, capped=False),
        bursts("labels", 8, 300, 80, 120),
        *(bursts(f"chat{index}", 150, 500, 1, 90, capped=False) for index in range(3)),
    )


def median_error(results, forecast=lambda result: result.ticket.forecast):
    """As a share of the wait by the simulator's clock, on waits over a second."""
    return median(abs(forecast(result) - result.wait) / result.wait for result in results if result.wait > 1)


def naive_error(results):
    """The same for the obvious forecast: the depth times the mean service time."""
    mean = sum(result.own_seconds for result in results) / len(results)
    return median_error(results, lambda result: result.ticket.depth * mean)
