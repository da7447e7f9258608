"""The `rankscope` command of a wheel: gives this process to the program inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).with_name("bin") / "rankscope"
    # Python ignores these, and the program and a recorded job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, ["rankscope", *sys.argv[1:]])
    except OSError as error:
        print(f"rankscope: cannot start {program}: {error.strerror}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
