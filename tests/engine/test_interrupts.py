"""Ctrl-C while blocks run in the calling thread."""

import signal

import pytest

import pymc_confreg as cr
from tests.helpers import RISK, assert_share

INTERRUPTED_CALL = 20


@pytest.fixture(autouse=True)
def _ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def certify_until(interrupt):
    """Run at a level that cannot be decided, and call ``interrupt`` inside one block."""
    sizes = []

    def paths(params, rng, size):
        sizes.append(size)
        if len(sizes) == INTERRUPTED_CALL:
            interrupt()
        return rng.random((size, 1))

    simulator = cr.from_function(None, paths)
    options = {"prob": 0.9, "confidence": 1 - RISK, "n_samples": 10**7, "cores": 1}
    return cr.certify(simulator, cr.Band(upper=0.9), **options).certificate, sizes


def press(times):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


def as_compiled_code_does(times):
    try:
        press(times)
    except KeyboardInterrupt as error:
        raise SystemError("returned a result with an exception set") from error


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("interrupt", [press, as_compiled_code_does])
def test_the_certificate_so_far_is_returned(interrupt, times):
    certificate, sizes = certify_until(lambda: interrupt(times))
    assert certificate.stopped == "interrupt"
    assert len(sizes) == INTERRUPTED_CALL
    n = certificate.n_samples
    assert_share(round(n * certificate.coverage), n, 0.9)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_interrupt_does_not_wait_for_the_block():
    finished, sizes = certify_until(lambda: press(1))
    abandoned, _ = certify_until(lambda: press(2))
    assert finished.n_samples - abandoned.n_samples == sizes[-1]


def test_a_handler_of_the_users_is_called_and_kept():
    heard = []
    handler = lambda number, frame: heard.append(number)
    signal.signal(signal.SIGINT, handler)
    certificate, _ = certify_until(lambda: press(1))
    assert (certificate.stopped, heard) == ("samples", [signal.SIGINT])
    assert signal.getsignal(signal.SIGINT) is handler
