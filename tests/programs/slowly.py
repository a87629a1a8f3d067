"""python slowly.py PROGRAM ...: with steps that leave the processor idle, until there is a file called `hurry`."""

import runpy
import sys
import time
from pathlib import Path

import outlast

due = outlast.Checkpointer.due


def due_in_a_while(self, step):
    time.sleep(0 if Path("hurry").exists() else 0.1)
    return due(self, step)


outlast.Checkpointer.due = due_in_a_while
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).absolute().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
