"""What another program on the desktop does: paste from the clipboard, or drop files on a window."""

import ctypes
import select
import time
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_long, c_ulong, c_void_p

from tests.viewer.gui.driver import PATIENCE

SELECTION_REQUEST, SELECTION_NOTIFY, CLIENT_MESSAGE = 30, 31, 33
# An XEvent is 24 longs. Its first four are the type, a serial number, a flag and the display.
Event = c_long * 24


class Client:
    def __init__(self, display):
        self.x = ctypes.CDLL("libX11.so.6")
        self.x.XOpenDisplay.restype = c_void_p
        self.display = c_void_p(self.x.XOpenDisplay(display.encode()))
        root = self.call("XDefaultRootWindow")
        self.window = self.call("XCreateSimpleWindow", root, 0, 0, 1, 1, 0, 0, 0)

    def call(self, name, *arguments):
        wide = [c_long(each) if isinstance(each, int) else each for each in arguments]
        return getattr(self.x, name)(self.display, *wide)

    def atom(self, name):
        return self.call("XInternAtom", name.encode(), 0)

    def send(self, window, kind, *fields):
        self.call("XSendEvent", window, 0, 0, Event(kind, 0, 0, 0, *fields))
        self.call("XFlush")

    def receive(self, kind):
        deadline = time.monotonic() + PATIENCE
        event = Event()
        while not self.call("XCheckTypedEvent", kind, event):
            assert time.monotonic() < deadline, f"no event of type {kind} came"
            select.select([self.call("XConnectionNumber")], [], [], 0.05)
        return event[4:]


@contextmanager
def connect(display):
    client = Client(display)
    try:
        yield client
    finally:
        client.call("XCloseDisplay")


def clipboard(display):
    with connect(display) as client:
        source, text, place = map(client.atom, ("CLIPBOARD", "UTF8_STRING", "PASTED"))
        client.call("XConvertSelection", source, text, place, client.window, 0)
        client.receive(SELECTION_NOTIFY)
        data = c_char_p()
        results = map(ctypes.byref, (c_ulong(), c_int(), c_ulong(), c_ulong(), data))
        client.call("XGetWindowProperty", client.window, place, 0, 1 << 20, 0, text, *results)
        return data.value.decode()


def drop(display, window, *paths):
    """The source's side of the XDND protocol."""
    with connect(display) as client:
        selection, uris = client.atom("XdndSelection"), client.atom("text/uri-list")

        def tell(message, *data):
            fields = (window, client.atom(message), 32, client.window, *data)
            client.send(window, CLIENT_MESSAGE, *fields)

        client.call("XSetSelectionOwner", selection, client.window, 0)
        tell("XdndEnter", 5 << 24, uris)
        tell("XdndPosition", 0, 300 << 16 | 300, 0, client.atom("XdndActionCopy"))
        client.receive(CLIENT_MESSAGE)
        tell("XdndDrop")
        _, asker, _, _, place, when = client.receive(SELECTION_REQUEST)[:6]
        text = "".join(f"{path.as_uri()}\r\n" for path in paths).encode()
        client.call("XChangeProperty", asker, place, uris, 8, 0, text, len(text))
        client.send(asker, SELECTION_NOTIFY, asker, selection, uris, place, when)
        client.receive(CLIENT_MESSAGE)
