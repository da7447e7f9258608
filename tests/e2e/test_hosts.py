"""One run across two hosts under mpirun. The hosts are network namespaces joined by a veth pair."""

import os
import shutil
import subprocess

import pytest

from bench.accuracy.harness import headline, rankscope, report

ADDRESSES = ("10.213.0.1", "10.213.0.2")


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, text=True, check=True)


@pytest.fixture
def hosts():
    if os.geteuid() != 0 or not shutil.which("ip") or not shutil.which("mpirun"):
        pytest.skip("needs root, iproute2 and mpirun")
    names = [f"rankscope-{os.getpid()}-{i}" for i in range(2)]
    made = []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
            pair = f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}"
            ip(*pair.split())
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


def test_two_hosts_train_like_one_rank(hosts, tmp_path, trace_of):
    # Stands in for ssh: runs a command on the second host, under a host name of its own.
    agent = tmp_path / "agent"
    agent.write_text(
        f"#!/bin/sh\nshift\nexec ip netns exec {hosts[1]} unshare --uts "
        'sh -c "echo second >/proc/sys/kernel/hostname; $*"\n'
    )
    agent.chmod(0o755)
    command = (
        f"ip netns exec {hosts[0]} mpirun --allow-run-as-root --bind-to none -n 4 "
        f"--host {ADDRESSES[0]}:2,{ADDRESSES[1]}:2 --mca plm_rsh_agent {agent} "
        "--mca pml ob1 --mca btl self,sm,tcp --mca btl_tcp_if_include eth0 --mca coll ^ucc,hcoll "
        f"{shutil.which('rankscope')} train --steps 2 --seq-length 48 --global-batch-size 4 "
        f"--tp 2 --cp 2 --timeout 60 --trace {tmp_path / 'trace'}"
    )
    run = subprocess.run(command.split(), capture_output=True, text=True, timeout=200, check=False)
    assert run.returncode == 0, run.stderr

    headers = rankscope("dump", tmp_path / "trace", "--type", "header").stdout.splitlines()
    remote = {line[len('{"rank":')] for line in headers if '"host":"second"' in line}
    assert remote == {"2", "3"}
    result = report("diff", trace_of(), tmp_path / "trace")
    assert result["verdict"] == "ok", headline(result)
