"""Makes the installed PyTorch write profiler traces and Flight Recorder dumps, on loopback."""

import multiprocessing
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="100", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

WORLD = 3
LATE_RANK = 1


def dump(out, name, rank):
    # The worker thread retires a call just after it wakes the caller.
    time.sleep(0.1)
    for form, data in (("pickle", c10d._dump_fr_trace()), ("json", c10d._dump_fr_trace_json())):
        (out / f"{name}-{form}").mkdir(exist_ok=True)
        (out / f"{name}-{form}" / f"trace_{rank}").write_bytes(data)


def train(out, rank):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(
            str(out / "profiler"), use_gzip=rank == 0
        ),
        record_shapes=True,
        profile_memory=True,
    ) as profiler:
        for _ in range(4):
            model(torch.ones(4, 8)).sum().backward()
            time.sleep(0.3 if rank == LATE_RANK else 0)
            dist.all_reduce(model[0].weight.grad)
            profiler.step()


def work(out, rank):
    store = dist.FileStore(str(out / "store"), WORLD)

    def meet(name):
        store.set(f"{name}{rank}", "")
        store.wait([f"{name}{other}" for other in range(WORLD)])

    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD)
    train(out, rank)
    pair = dist.new_group([0, 2])
    dist.broadcast(torch.ones(2), 0)
    dist.all_gather([torch.ones(2) for _ in range(WORLD)], torch.ones(2))
    dist.barrier()
    dump(out, "healthy", rank)
    meet("healthy")

    # Rank 2 never comes. Rank 0 waits for it, and rank 1 for both.
    if rank != 2:
        options = c10d.AllreduceOptions()
        options.timeout = timedelta(seconds=2)
        call = (pair if rank == 0 else dist.group.WORLD).allreduce([torch.ones(5)], options)
    dump(out, "waiting", rank)
    if rank != 2:
        with suppress(RuntimeError):
            call.wait()
    dump(out, "timed-out", rank)
    meet("end")
    os._exit(0)


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=work, args=(Path(sys.argv[1]), r)) for r in range(WORLD)]
    for process in ranks:
        process.daemon = True
        process.start()
    for process in ranks:
        process.join(60)
    sys.exit(any(process.exitcode != 0 for process in ranks))
