import os
import runpy
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from lab import Lab

runpy.run_path(str(Path(__file__).parent / "guard" / "sitecustomize.py"))

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}

# A test runner started in the background would otherwise hand an ignored SIGINT down to the commands.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("outlast", deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.load_profile("outlast")


@pytest.fixture
def lab(tmp_path):
    made = Lab(tmp_path)
    yield made
    made.close()


@pytest.fixture
def piece(tmp_path):
    return tmp_path / "piece"
