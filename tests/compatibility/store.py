"""Stores what later releases must still read. Run it when a format's version rises:

    ./dev run python -m tests.compatibility.store

It leaves the versions that are stored already as they are.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
from pathlib import Path

from bench.accuracy.harness import rankscope
from cmake.build_archive import without_owner

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

# The exit codes of the two ranks of 0.1/program.c, in each of its modes.
MODES = {"healthy": [0, 0], "scaled": [0, 0], "killed": [1, -signal.SIGKILL]}
# Which steps this one keeps depends on timing, and its values would make a long dump.
BOUNDED = {"bounded": [0, 0]}
REPORTS = (
    *(f"{command} {mode}" for command in ("info", "explain") for mode in MODES | BOUNDED),
    "diff healthy healthy --exact",
    "diff healthy scaled",
    "diff healthy killed",
    "diff bounded bounded",
    "diff healthy --ranks 0,1",
    "profile healthy",
)
TRAINING = ("--seq-length=32", "--global-batch-size=2", "--lr=0.01", "--quiet")
MODEL = (
    *("--num-layers=1", "--hidden-size=8", "--ffn-hidden-size=8"),
    *("--num-attention-heads=2", "--num-query-groups=2", "--tie-embeddings"),
)


def format_version():
    text = (ROOT / "formats/trace/chunk.h").read_text()
    return ".".join(re.search(rf"format_{part} = (\d+)", text)[1] for part in ("major", "minor"))


def schema():
    """A line for each field and enum member of trace.proto."""
    text = re.sub(r"//.*", "", (ROOT / "formats/trace/trace.proto").read_text())
    return [
        f"{name}: {field.strip()}"
        for name, body in re.findall(r"^(?:message|enum) (\w+) \{(.*?)^\}", text, re.M | re.S)
        for field in re.findall(r"([\w ]+ = \d+);", body)
    ]


def record_with_the_frozen_header(folder):
    """Writes a trace for each mode, through today's library."""
    library = Path(shutil.which("rankscope")).parents[1] / "lib"
    program = folder / "program"
    linking = [library / "librankscope.so.1", f"-Wl,-rpath,{library}"]
    subprocess.run(["gcc", HERE / "0.1/program.c", *linking, "-o", program], check=True)
    bare = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
    for mode, expected in (MODES | BOUNDED).items():
        codes = [
            subprocess.call([program, mode, rank, mode], cwd=folder, env=bare) for rank in "01"
        ]
        assert codes == expected, mode
    program.unlink()


def output_in(folder, command):
    words = ["rankscope", *command.split()]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False).stdout


def records(folder, trace):
    """Stream by stream, since streams interleave by chance."""
    lines = map(json.loads, output_in(folder, f"dump {trace}").splitlines())
    return sorted(lines, key=lambda record: (record["rank"], record["stream"]))


def conclusions(folder, command):
    """What a script may rely on: the names of the fields, and the values that are not prose."""
    report = json.loads(output_in(folder, f"{command} --json"))
    stable = ("schema", "verdict", "ranks", "steps", "events", "tensors", "launches", "ending")
    kept = {key: report[key] for key in stable if isinstance(report.get(key), int | str)}
    kept["fields"] = dict.fromkeys(report, True)
    if report.get("verdict") in ("failed", "diverged"):
        cause = report["findings"][0]
        place = ("kind", "severity", "ranks", "step", "microbatch", "phase", "site", "tensor")
        kept["cause"] = {key: cause[key] for key in place}
        kept["cause"]["fields"] = dict.fromkeys(cause, True)
    return kept


def train(*flags):
    result = rankscope("train", *TRAINING, *flags)
    assert result.returncode == 0, result.stderr


def pack(folder, archive):
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(folder.iterdir()):
            packed.add(path, path.name, filter=without_owner)


def store_traces(target):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        record_with_the_frozen_header(folder)
        for mode in MODES:
            (folder / f"{mode}.json").write_text(json.dumps(records(folder, mode)))
        reports = {command: conclusions(folder, command) for command in REPORTS}
        target.mkdir()
        pack(folder, target / "traces.tar.xz")
    lines = (f"{json.dumps(command)}: {json.dumps(kept)}" for command, kept in reports.items())
    (target / "reports.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (target / "schema.txt").write_text("\n".join(schema()) + "\n")


def store_checkpoint():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train(*MODEL, "--steps=2", "--save", folder / "checkpoint")
        train(*MODEL, "--steps=4", "--metrics", folder / "unbroken.jsonl")
        archive = HERE / f"checkpoint-{checkpoint_version(folder / 'checkpoint')}.tar.xz"
        if not archive.exists():
            pack(folder, archive)


def checkpoint_version(checkpoint):
    return json.loads((checkpoint / "rankscope_state.json").read_text())["version"]


def main():
    # Traces hold the host's name, so this process takes a namespace in which it has none.
    user, group = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWUTS)
    maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    socket.sethostname("host")
    if not (target := HERE / f"format-{format_version()}").exists():
        store_traces(target)
    store_checkpoint()


if __name__ == "__main__":
    main()
