"""Putting the stored job where it can be run."""

import shutil

from released import HERE, JOB


def describe(lab):
    shutil.copy(HERE / "program.py", lab.work)
    checkpoint, restart = {"every": "never", "durable": "auto"}, {"stop_grace": "1s"}
    lab.job(["python", "program.py"], nodes=3, checkpoint=checkpoint, restart=restart)


def unpack(lab):
    describe(lab)
    shutil.copytree(JOB, lab.directory().path)
