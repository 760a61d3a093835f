"""One try at getting a request its answer. It is never reset: the next try is a new one."""

from msgspec import Struct

from sidecar.protocol.fields import Body
from sidecar.proxy.upstream.client import Answer, OutgoingBody


class Attempt(Struct, eq=False):
    # Written by sender.py
    body: OutgoingBody | None = None
    question: Body = b""  # the body for this Ollama, until the relay knows whether its answer can be continued
    answer: Answer | None = None
    began_in_outage: bool = False
    found_outage: bool = False  # it failed, and the upstream could not list its models either
    was_spare: bool = False  # when the connection broke, so it is not what broke it
    was_turned_back: bool = False  # before it reached a model

    # Written by outbound/relay.py
    is_relayed: bool = False  # its answer has begun to go to the client, so another can only continue it
    is_whole: bool = False

    @property
    def may_have_run(self) -> bool:
        return self.body is not None and self.body.was_sent and not self.was_turned_back

    def hang_up(self) -> None:
        """Before the answer's end, this stops the GPU."""
        if self.answer:
            self.answer.response.release()
