"""A ring file that fails under a Python job, whose faulthandler also wants SIGBUS."""

import os

from tests.pytorch import launch, tiny


def truncating(trace):
    def truncate(step):
        for ring in trace.glob("*.ring") if step == 0 else ():
            os.truncate(ring, 0)

    return tiny.train(tiny.Model(), after_step=truncate)


def test_the_job_goes_on_unchanged(tmp_path):
    job = launch.run(truncating, tmp_path, trace=tmp_path)
    assert job.results == launch.run(tiny.plain).results
    assert job.output.count("recording has stopped") == 1
