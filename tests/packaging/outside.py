"""Checks that hold for the wheel and the archive alike, as on a machine without the checkout."""

import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def build_folder():
    return Path(shutil.which("rankscope")).parents[1]


def hiding_the_checkout():
    """Words that run a command with the checkout covered, where mount namespaces are allowed."""
    script = 'mount -t tmpfs none "$0" && exec "$@"'
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, ROOT]
    if shutil.which("unshare") and subprocess.run([*words, "true"], check=False).returncode == 0:
        return words
    return []


def check_the_demo(programs, folder):
    shutil.copytree(ROOT / "samples", folder / "samples")
    environment = {
        "PATH": f"{programs}:/usr/bin:/bin",
        "RANKSCOPE_SAMPLE_FOLDER": str(folder / "demo"),
        "LD_DEBUG": "files",
        "LD_DEBUG_OUTPUT": str(folder / "loaded"),
    }
    demo = subprocess.run(
        [*hiding_the_checkout(), "samples/demo.sh"],
        env=environment,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "1.010 times the reference" in demo.stdout
    loaded = "".join(path.read_text() for path in folder.glob("loaded.*"))
    assert "libmpi.so" in loaded
    assert str(ROOT) not in loaded


def check_the_licences(prefix):
    folder = prefix / "share/licenses/rankscope"
    assert (folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    listing = (folder / "THIRD-PARTY").read_text().partition("\n\n")[2]
    names = [line.split()[0] for line in listing.splitlines()]
    # Shared libraries, a static one, and two that are only headers.
    for part in ("protobuf", "libarchive", "simdutf", "abseil", "tbb", "zstd", "xxhash", "cli11"):
        assert any(part in name for name in names), listing
    assert not re.search("gtest|text not found", listing), listing
    for name in names:
        assert any(text.stat().st_size > 100 for text in (folder / "third-party" / name).iterdir())
    return names
