"""The quick part of `make simulate`."""

import json
import subprocess
import sys

import pytest
from lab import TESTS

pytestmark = pytest.mark.slow


def simulate(*arguments):
    line = [sys.executable, "-m", "simulator", "--jobs=1", *map(str, arguments)]
    return subprocess.run(line, cwd=TESTS, capture_output=True, text=True)


@pytest.mark.parametrize("first", [0, 100])
def test_the_promises_hold(first):
    done = simulate(first, "--count=100")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["finished"] > 80


def test_the_promises_hold_through_notices_and_mending():
    done = simulate("--evictions", "--count=60")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["finished"] > 40


@pytest.mark.parametrize("promise", range(1, 8))
def test_a_promise_broken_on_purpose_is_caught(promise):
    assert f"promise {promise} is broken" in simulate("--count=400", f"--sabotage={promise}").stdout


def test_a_seed_gives_the_same_run_each_time():
    first, second = ([line for line in simulate(1).stdout.splitlines() if "pid=" not in line] for _ in range(2))
    assert first == second
    assert any("NodesLost" in line for line in first)
