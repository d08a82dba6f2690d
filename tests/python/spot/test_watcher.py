import queue
import signal
import time
import warnings

import pytest

import dlrt
from dlrt.testing import MetadataServer
from helpers import eventually, python

ACTION = "/latest/meta-data/spot/instance-action"


def polls(server):
    return [status for _, path, status in list(server.requests) if path == ACTION]


def after_polls(server, count=2):
    start = len(polls(server))
    eventually(lambda: len(polls(server)) > start + count)


@pytest.mark.parametrize(
    ("post", "kind", "seconds"),
    [
        (lambda server: server.interrupt(), "interruption", 120),
        (lambda server: server.interrupt("stop", 60), "interruption", 60),
        (lambda server: server.interrupt("hibernate", 0), "interruption", 0),
        (lambda server: server.set_lifecycle_state("Terminated"), "termination", 30),
        (lambda server: server.schedule_maintenance(200), "maintenance", 200),
        (lambda server: signal.raise_signal(signal.SIGTERM), "signal", 30),
        (lambda server: signal.raise_signal(signal.SIGUSR1), "signal", 30),
    ],
)
def test_each_notice_means_stop_by_its_deadline(server, watcher, post, kind, seconds):
    assert (watcher.notice, watcher.check()) == (None, dlrt.Action.CONTINUE)
    before = time.time()
    post(server)
    notice = eventually(lambda: watcher.notice)
    assert notice.kind == kind
    assert before - 2 <= notice.deadline - seconds <= time.time()
    assert [watcher.check(), watcher.check()] == [dlrt.Action.STOP] * 2


def test_distant_or_cancelled_maintenance_and_a_healthy_state_mean_nothing(server, watcher):
    server.set_lifecycle_state("InService")
    for seconds, state in [(86400, "active"), (10, "canceled"), (-10, "completed")]:
        server.schedule_maintenance(seconds, state)
        after_polls(server)
        assert watcher.notice is None


def test_a_rebalance_means_save_once_and_is_outranked_by_an_interruption(server, watcher):
    seen = queue.Queue()
    watcher.on_notice(seen.put)
    server.rebalance()
    assert seen.get(timeout=20) == dlrt.Notice("rebalance", None)
    assert watcher.check() is dlrt.Action.SAVE
    after_polls(server)
    assert watcher.check() is dlrt.Action.CONTINUE
    server.interrupt()
    assert seen.get(timeout=20).kind == "interruption"
    assert seen.empty()


def test_a_notice_is_seen_within_two_polls_of_a_revoked_token(server, watcher):
    after_polls(server)
    server.revoke_tokens()
    server.interrupt()
    start = len(polls(server))
    eventually(lambda: watcher.notice)
    assert len(polls(server)) - start <= 2
    assert [method for method, _, _ in server.requests].count("PUT") == 2


def test_a_hanging_token_request_falls_back_to_v1_with_one_warning():
    server = MetadataServer(require_token=False, token_requests="hang")
    warns = pytest.warns(UserWarning, match="hop limit")
    with server, warns as warned, dlrt.SpotWatcher(endpoint=server.endpoint, interval=0.01) as spot:
        after_polls(server, 5)
        server.interrupt()
        assert eventually(lambda: spot.notice).kind == "interruption"
    assert len(warned) == 1


def test_a_refused_token_falls_back_to_v1_unless_that_is_disabled(monkeypatch):
    with MetadataServer(require_token=False, token_requests="refuse") as server:
        server.interrupt()
        with dlrt.SpotWatcher(endpoint=server.endpoint) as watcher:
            eventually(lambda: watcher.notice)
        server.requests.clear()
        monkeypatch.setenv("AWS_EC2_METADATA_V1_DISABLED", "true")
        warns = pytest.warns(UserWarning, match="notices may be missed")
        with warns, dlrt.SpotWatcher(endpoint=server.endpoint, interval=0.01):
            eventually(lambda: len(server.requests) > 3)
        assert {method for method, _, _ in server.requests} == {"PUT"}


@pytest.mark.parametrize("status", [403, 429, 503])
def test_a_failing_service_is_warned_of_once_and_read_again_when_it_is_back(
    server, watcher, status
):
    after_polls(server)
    with pytest.warns(UserWarning, match=f"status {status}") as warned:
        server.failure = status
        eventually(lambda: polls(server).count(status) > 4)
        server.failure = None
        server.interrupt()
        eventually(lambda: watcher.notice)
    assert len(warned) == 1


def test_a_garbled_answer_hides_no_other_notice(server, watcher):
    with pytest.warns(UserWarning, match="instance-action"):
        server.put("spot/instance-action", "<html>")
        after_polls(server)
        server.rebalance()
        assert eventually(lambda: watcher.notice).kind == "rebalance"


def test_the_endpoint_variable_is_used_unless_disabled_and_no_proxy_is(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.endpoint)
    server.interrupt()
    with MetadataServer() as proxy, dlrt.SpotWatcher(interval=0.001) as disabled:
        monkeypatch.setenv("http_proxy", proxy.endpoint)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        with dlrt.SpotWatcher() as enabled:
            eventually(lambda: enabled.notice)
        assert disabled.notice is None and not proxy.requests


def test_a_callback_may_come_late_fail_or_close_the_watcher(watcher):
    seen = queue.Queue()
    watcher.trigger()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        watcher.on_notice(lambda notice: 1 / 0)
        watcher.on_notice(lambda notice: (watcher.close(), seen.put(notice.kind)))
        assert seen.get(timeout=20) == "manual"
    assert "ZeroDivisionError" in str(warned[0].message)


@pytest.mark.parametrize(
    "options", [dict(interval=0), dict(grace=-1), dict(signals=[9]), dict(endpoint="localhost")]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        dlrt.SpotWatcher(**options)


def test_importing_dlrt_contacts_nothing_and_installs_no_handler(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.endpoint)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    result = python("import dlrt, signal; signal.raise_signal(signal.SIGTERM)")
    assert result.returncode == -signal.SIGTERM and not server.requests
