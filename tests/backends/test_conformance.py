"""What the controller relies on from every back end. A new one is added to BACKENDS."""

import os
import signal
from pathlib import Path

import pytest
from lab import is_alive, kill, until

from outlast.backends.base import Request
from outlast.control.job import backend_of
from outlast.journal.directory import JobDirectory
from outlast.spec.model import Checkpoint, Spec
from outlast.wire import frames, tls
from outlast.wire.control import Report
from outlast.wire.requests import Peek

BACKENDS = ["local"]


class Bench:
    def __init__(self, lab, name):
        self.directory = JobDirectory(lab.root / "job")
        self.directory.path.mkdir()
        tls.create_identity(self.directory.identity)
        self.spec = Spec("true", "job", str(lab.work), backend=name, checkpoint=Checkpoint(scratch=str(lab.scratch)))
        self.restart()

    def restart(self):
        """As a later controller finds it."""
        self.backend = backend_of(self.directory, "0123456789abcdef", self.spec)

    def reports(self, request):
        """Once the request is granted: from the agent of each machine, by name."""
        self.backend.request(request)

        def granted():
            found = self.backend.observe(request.name)
            return (found.state, found.revision) == ("ACTIVE", request.revision) and found

        return {each.name: self.peek(each.address) for each in until(granted).machines if each.health == "up"}

    def peek(self, address):
        with tls.dial(address, tls.context(self.directory.identity), 30) as connection:
            return frames.exchange(connection, Peek(), Report)

    def health(self, node):
        return {each.name: each.health for each in self.backend.observe("a").machines}.get(node, "gone")


@pytest.fixture(params=BACKENDS)
def bench(request, lab, monkeypatch):
    monkeypatch.setattr(os, "environ", lab.env)
    return Bench(lab, request.param)


def test_what_was_never_asked_for_is_absent_and_can_be_released(bench, lab):
    assert bench.backend.render(Request("a", 1, 2))
    assert bench.backend.observe("a").state == "ABSENT"
    bench.backend.release("a")
    bench.backend.discard_scratch()
    lab.assert_nothing_left()


def test_each_machine_has_an_agent_and_scratch_of_its_own(bench):
    reports = bench.reports(Request("a", 1, 3)).values()
    assert len({each.boot for each in reports}) == len({each.scratch for each in reports}) == 3


def test_asking_again_makes_nothing_twice_even_from_a_later_controller(bench):
    first = bench.reports(Request("a", 1, 2))
    assert bench.reports(Request("a", 1, 2)) == first
    bench.restart()
    assert bench.reports(Request("a", 1, 2)) == first


def test_a_later_controller_can_give_everything_back(bench, lab):
    reports = bench.reports(Request("a", 1, 2)).values()
    kill(next(iter(reports)).pid, signal.SIGSTOP)
    bench.restart()
    bench.backend.release("other")
    assert all(is_alive(each.pid) for each in reports)
    bench.backend.release("a")
    until(lambda: bench.backend.observe("a").state == "ABSENT")
    assert lab.processes() == []
    assert all(Path(each.scratch).is_dir() for each in reports)
    bench.backend.discard_scratch()
    lab.assert_nothing_left()


def test_preferred_nodes_come_back_with_their_scratch(bench):
    before = bench.reports(Request("a", 1, 2))
    for name, report in before.items():
        Path(report.scratch, "mine").write_text(name)
    bench.backend.release("a")
    bench.restart()
    after = bench.reports(Request("b", 1, 2, prefer=tuple(before)))
    assert {name: Path(each.scratch, "mine").read_text() for name, each in after.items()} == {n: n for n in before}
    assert not {each.boot for each in before.values()} & {each.boot for each in after.values()}


def test_a_machine_is_gone_only_when_it_is_dead(bench):
    (name, report), (other, last) = bench.reports(Request("a", 1, 2)).items()
    kill(report.pid, signal.SIGSTOP)
    assert bench.health(name) != "gone"
    kill(report.pid)
    until(lambda: bench.health(name) == "gone")
    assert bench.health(other) == "up"
    kill(last.pid)
    until(lambda: bench.backend.observe("a").state == "FAILED")


def test_an_excluded_machine_is_ended_and_replaced_by_a_blank_one(bench):
    if not bench.backend.elastic:
        pytest.skip("this back end replaces whole allocations")
    before = bench.reports(Request("a", 1, 2))
    lost, kept = before
    after = bench.reports(Request("a", 2, 2, exclude=(lost,)))
    assert not is_alive(before[lost].pid)
    assert after.pop(kept) == before[kept]
    ((name, added),) = after.items()
    assert name != lost
    assert added.scratch != before[lost].scratch
    assert bench.backend.observe("a").dormant == (lost,)
