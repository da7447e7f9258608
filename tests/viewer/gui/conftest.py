import os
import shutil
import subprocess

import pytest

from tests.viewer.gui.driver import SAMPLES, Viewer


@pytest.fixture(autouse=True, scope="session")
def _built():
    if not shutil.which("rankscope-view"):
        pytest.skip("rankscope-view was not built")


@pytest.fixture(scope="session")
def display():
    """An X server of the tests' own, on a display number that it picks."""
    for program in ("Xvfb", "xdotool"):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    reading, writing = os.pipe()
    # Without -r, a key that is held up by a busy machine would repeat.
    options = f"-displayfd {writing} -nolisten tcp -noreset -r -screen 0 1600x1000x24"
    server = subprocess.Popen(
        ["Xvfb", *options.split()], pass_fds=[writing], stderr=subprocess.DEVNULL
    )
    os.close(writing)
    with os.fdopen(reading) as pipe:
        number = pipe.readline().strip()
    assert number, "Xvfb did not start"
    yield f":{number}"
    server.terminate()
    try:
        server.wait(10)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()


@pytest.fixture
def desktop(display, tmp_path):
    """The environment of a user with that display, and with no settings yet."""
    inherited = {name: value for name, value in os.environ.items() if name != "WAYLAND_DISPLAY"}
    return {**inherited, "DISPLAY": display, "XDG_CONFIG_HOME": str(tmp_path / "config")}


@pytest.fixture
def viewer(desktop, tmp_path):
    """Starts `rankscope view` with some arguments, and waits until it has settled."""
    started = []

    def start(*arguments, settle=True, size="1280x720"):
        words = ["rankscope", "view", *arguments, *(["--size", size] if size else [])]
        started.append(Viewer(words, desktop, tmp_path / f"probe-{len(started)}.json"))
        started[-1].wait(settle=settle)
        return started[-1]

    yield start
    for each in started:
        each.kill()


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """Runs a script of samples/, once a session, and gives the folder that it worked in."""
    known = {}

    def run(command):
        if command not in known:
            folder = tmp_path_factory.mktemp("sample")
            script, *arguments = command.split()
            environment = {**os.environ, "RANKSCOPE_SAMPLE_FOLDER": str(folder)}
            subprocess.run(
                [SAMPLES / script, *arguments], env=environment, capture_output=True, check=True
            )
            known[command] = folder
        return known[command]

    return run
