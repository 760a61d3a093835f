import pytest

from sidecar.core.policy import REQUESTS, RateLimit
from sidecar.core.snapshot import Denial, DenialReason
from sidecar.proxy.refusal import Denied


@pytest.mark.parametrize(("wait", "is_final"), [(0.5, False), (120, False), (121, True)])
def test_a_rate_limit_tells_its_true_wait_and_is_retried_only_if_every_sdk_would(wait, is_final):
    refusal = Denied(Denial(DenialReason.RATE, wait, RateLimit("global", REQUESTS, 1, 1)))
    assert (refusal.retry_after, refusal.is_final) == (wait, is_final)


def test_a_full_queue_is_retried_however_long_its_forecast():
    refusal = Denied(Denial(DenialReason.FULL, 3600))
    assert (refusal.retry_after, refusal.is_final) == (60, False)
