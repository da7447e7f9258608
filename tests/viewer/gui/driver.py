"""Drives a real viewer with real key and mouse events, and reads back what its frames show."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

PATIENCE = 60
SAMPLES = Path(__file__).resolve().parents[3] / "samples"
# Flags of a run that several tests open.
NAN = "--tp 2 --pp 2 --target sm_90 --inject nan@layers.1.attn.core,rank=1,step=1"


class Viewer:
    """Each action returns the state that it led to: the fields of viewer/gui/app/probe_file.cpp."""

    def __init__(self, command, environment, probe, stdout=None):
        self.environment = environment
        self.probe = probe
        self.xdotool("mousemove", 1599, 999)
        self.process = subprocess.Popen(
            [*map(str, command)],
            stdout=stdout,
            env={**environment, "RANKSCOPE_VIEW_PROBE": str(probe)},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def xdotool(self, *words):
        command = ["xdotool", *map(str, words)]
        return subprocess.run(
            command, env=self.environment, check=True, capture_output=True, text=True
        ).stdout

    @property
    def state(self):
        return SimpleNamespace(**json.loads(self.probe.read_text()))

    def wait(self, condition=lambda state: True, settle=True):
        """Until the condition holds, and with `settle` the window is at rest and loads nothing."""
        deadline = time.monotonic() + PATIENCE
        state = None
        while time.monotonic() < deadline:
            assert self.process.poll() is None, f"it exited: {self.process.stderr.read()}"
            if self.probe.exists():
                state = self.state
                try:
                    if (state.settled or not settle) and condition(state):
                        return state
                except KeyError:
                    pass
            time.sleep(0.01)
        raise AssertionError(f"it never got there; the last state was {state}")

    def send(self, *words, settle=True):
        """Events arrive in order, so a nudge of the mouse after them shows that all were taken."""
        x, y = map(int, self.state.mouse)
        self.xdotool(*words)
        return self.point(x, y ^ 1, settle)

    def key(self, *keys, settle=True):
        """In xdotool's spelling, such as "Right" or "ctrl+o"."""
        self.focus()
        return self.send("key", "--delay", 4, *keys, settle=settle)

    def type(self, text):
        self.focus()
        return self.send("type", "--delay", 4, "--", text)

    def focus(self):
        """With no window manager, keys go to the window under the mouse."""
        if not 0 <= self.state.mouse[0] < self.state.size[0]:
            self.point(self.state.size[0] // 2, 3, settle=False)

    def place(self, name, x=0.5, y=0.5):
        """A point of a target, in shares of its width and height."""
        state = self.wait(lambda state: name in state.targets, settle=False)
        left, top, right, bottom = state.targets[name]
        return int(left + x * (right - left)), int(top + y * (bottom - top))

    def point(self, x, y, settle=True):
        self.xdotool("mousemove", x, y)
        return self.wait(lambda state: state.mouse == [x, y], settle)

    def hover(self, name, x=0.5, y=0.5):
        return self.point(*self.place(name, x, y))

    def click(self, name, x=0.5, y=0.5, button=1, times=1, settle=True):
        self.point(*self.place(name, x, y), settle=False)
        return self.send("click", "--repeat", times, "--delay", 1, button, settle=settle)

    def scroll(self, name, notches, x=0.5, y=0.5):
        """Upwards if positive."""
        self.point(*self.place(name, x, y), settle=False)
        wheel = 4 if notches > 0 else 5
        return self.send("click", "--repeat", abs(notches), "--delay", 1, wheel)

    def drag(self, name, right, down=0, x=0.5, y=0.5, button=1):
        """By so many pixels."""
        start = self.place(name, x, y)
        self.point(*start, settle=False)
        self.send("mousedown", button, settle=False)
        self.point(start[0] + right, start[1] + down, settle=False)
        return self.send("mouseup", button)

    def quit(self):
        self.focus()
        self.xdotool("key", "ctrl+q")
        return self.process.wait(PATIENCE)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
