"""What `status` and `top` tell a visitor about their own part: the wait, their use and their quotas."""

from sidecar.cli.text import counted, duration
from sidecar.protocol.text import Json


def problems(view: Json) -> list[str]:
    upstream = view["upstream"]
    if not upstream["answers"]:
        return ["Ollama does not answer, so requests are being held"]
    return [] if upstream["breaker"] == "closed" else ["Ollama is failing, so requests are being held"]


def pauses(view: Json) -> list[str]:
    if view["everybodyIsPaused"]:
        return ["an operator holds everybody's requests"]
    return ["an operator holds your requests"] if view["you"] and view["you"]["isPaused"] else []


def own(view: Json) -> list[str]:
    wait = view["estimatedWaitMs"]
    notes = [f"a new request would {'be held' if wait is None else f'wait about {duration(wait / 1000)}'}"]
    you = view["you"]
    if you and you["use"]:
        today = you["use"][-1]
        counts = f"{counted(today['requests'], 'request')}, {counted(today['tokens'], 'token')}"
        notes.append(f"{you['name']} has used {counts} and {duration(today['gpuSeconds'])} of GPU time today")
    return ["; ".join(notes)]


def quotas(view: Json) -> list[str]:
    return [
        f"{quota['remaining']:,} of {quota['limit']:,} {quota['unit']} left today ({quota['rule']}, {quota['key']})"
        for quota in (view["you"]["quotas"] if view["you"] else ())
    ]
