"""Writes files in the shapes of PyTorch's GPU tools, which this machine cannot run."""

import pickle
from pathlib import Path

import pytest

from bench.accuracy import harness

PUBLIC = Path(__file__).resolve().parents[3] / "shared" / "data"


def public(name):
    if not (PUBLIC / name).exists():
        pytest.skip(f"needs the public files ../shared/data/{name}")
    return PUBLIC / name


def refusal(*words):
    result = harness.rankscope(*words)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result
    return result.stderr


def call(group, sequence, name="all_reduce", state="completed", size=8, dtype="Float"):
    paired = name.startswith(("send", "recv", "coalesced"))
    return {
        "process_group": (group, "undefined"),
        "pg_id": int(group),
        "collective_seq_id": 0 if paired else sequence,
        "p2p_seq_id": sequence if paired else 0,
        "is_p2p": paired,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]],
        "output_sizes": [[size]],
        "input_dtypes": [dtype],
        "output_dtypes": [dtype],
        "state": state,
        "retired": state == "completed",
    }


def pending(*words, **more):
    return call(*words, state="scheduled", **more)


def write_dumps(folder, groups, calls, only_active=False, protocol=2):
    """`calls` has a list for each rank, or None for one that leaves no dump."""
    folder.mkdir(exist_ok=True)
    for rank, own in enumerate(calls):
        if own is None:
            continue
        entries = [{**one, "time_created_ns": 10**18 + i} for i, one in enumerate(own)]
        dump = {
            "version": "2.10",
            "pg_config": {
                name: {"name": name, "desc": "undefined", "ranks": str(members)}
                for name, members in groups.items()
                if rank in members
            },
            "pg_status": {
                str(one["pg_id"]): {
                    "last_enqueued_collective": one["collective_seq_id"] + one["p2p_seq_id"]
                }
                for one in own
            },
            "entries": [one for one in entries if not (only_active and one["retired"])],
        }
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump, protocol))
    return folder


def span(category, name, start, length, thread=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "tid": thread,
        "ts": start,
        "dur": length,
        "args": args,
    }


def gpu_trace(rank=0, world=1, steps=2, gemm_us=(600,), clock_us=0):
    """Each 1 ms step runs a GEMM, and an all-reduce that ends 100 us after the last rank's."""
    host, device = [], []
    for step in range(steps):
        start = 5000 + clock_us + 1000 * step
        gemm = {"correlation": 2 * step + 1, "device": rank, "stream": 7}
        reduce = {"correlation": 2 * step + 2, "device": rank, "stream": 20}
        reduce |= {"Collective name": "allreduce", "dtype": "BFloat16", "In msg nelems": 64}
        reduce |= {"Process Group Name": "0", "Process Group Description": "default_pg"}
        gemm |= {"grid": [4, 2, 1], "block": [128, 1, 1], "registers per thread": 96}
        late = max(gemm_us) - gemm_us[rank]
        host += [
            span("user_annotation", f"ProfilerStep#{10 + step}", start, 1000),
            span("cpu_op", "aten::mm", start + 10, 20, **{"Sequence number": 1}),
            span("cuda_runtime", "cudaLaunchKernel", start + 15, 5, correlation=2 * step + 1),
            span("cpu_op", "c10d::allreduce_", start + 40, 20),
            span("cuda_driver", "cuLaunchKernelEx", start + 45, 5, correlation=2 * step + 2),
        ]
        device += [
            span("kernel", "void gemm<float>(float*, int)", start + 50, gemm_us[rank], **gemm),
            span(
                "kernel", "ncclDevKernel_Generic", start + 50 + gemm_us[rank], late + 100, **reduce
            ),
        ]
    group = {"pg_name": "0", "pg_desc": "default_pg", "ranks": list(range(world))}
    return {
        "schemaVersion": 1,
        "distributedInfo": {"rank": rank, "world_size": world, "pg_config": [group]},
        "host_name": f"node{rank}",
        "traceEvents": device + host,
        "baseTimeNanoseconds": 1_700_000_000 * 10**9,
    }
