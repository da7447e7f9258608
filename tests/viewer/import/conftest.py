import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def gloo_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    script = Path(__file__).with_name("gloo_job.py")
    subprocess.run([sys.executable, script, folder], check=True, timeout=300)
    return folder
