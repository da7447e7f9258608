"""Recording keeps no tensor alive, waits for no collective, and swallows no error of the job."""

import ctypes
import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from rankscope import _abi, _process
from rankscope.hooks import devices
from torch import nn
from torch.distributed import _functional_collectives as functional

from bench.accuracy.harness import headline, records, report
from tests.pytorch import late_device, tiny
from tests.pytorch.late_device import Nccl, on_both_devices
from tests.pytorch.launch import run


def gathers_behind_a_slow_kernel():
    dist.init_process_group("gloo")
    nn.Linear(2, 2)(torch.ones(2))
    late_device.current.launch("slow", seconds=1)
    gathered = torch.empty(8)
    work = dist.all_gather_into_tensor(gathered, torch.ones(4), async_op=True)
    work.wait()
    references = [weakref.ref(work), weakref.ref(gathered.untyped_storage())]
    del work, gathered
    time.sleep(0.2)  # gloo's own thread lets go a moment later.
    return [reference() is None for reference in references], late_device.current.mark().is_set()


def test_a_work_is_let_go_once_the_job_has_waited_though_the_device_is_behind(tmp_path):
    job = run(gathers_behind_a_slow_kernel, ranks=2, trace=tmp_path, device=Nccl())
    assert job.results == [([True, True], False)] * 2
    begin = next(one for one in records(tmp_path, "collective") if one["rank"] == 0)
    ends = [one for one in records(tmp_path, "completion") if one["rank"] == 0]
    end = next(one for one in ends if one["id"] == begin["id"])
    assert end["time_ns"] - begin["time_ns"] > 0.9e9


def waits_as_compiled_code_does():
    dist.init_process_group("gloo")
    nn.Linear(2, 2)(torch.ones(2))
    late_device.current.launch("slow", seconds=1)
    operators = torch.ops._c10d_functional
    operators.wait_tensor(operators.all_reduce(torch.ones(4), "sum", dist.group.WORLD.group_name))
    return len(late_device.current.kernels_by_work)


def test_so_is_the_work_of_a_compiled_collective(tmp_path):
    job = run(waits_as_compiled_code_does, ranks=2, trace=tmp_path, device=Nccl())
    assert job.results == [0, 0]


def pauses_without_the_collector():
    gc.disable()
    model = nn.Linear(2, 2)

    def step():
        result = model(torch.ones(2)).detach().clone()
        time.sleep(1.5)
        return weakref.ref(result)

    return step()() is None


def test_the_record_of_a_stall_keeps_no_local_alive(tmp_path):
    assert run(pauses_without_the_collector, trace=tmp_path).results == [True]
    assert records(tmp_path, "stall")[0]["stall"]["frames"][0]["function"] == "step"


def overlaps_a_collective(folder):
    """Rank 1 joins only once rank 0 has got past the module that started the call."""

    class Summed(nn.Module):
        def forward(self, x):
            return functional.all_reduce(x, "sum", dist.group.WORLD)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.summed, self.head = Summed(), nn.Linear(4, 1)

        def forward(self, x):
            deadline = time.monotonic() + 10
            while tiny.rank() == 1 and not (folder / "past").exists():
                assert time.monotonic() < deadline, "rank 0 waited for the collective"
                time.sleep(0.01)
            total = self.summed(x)
            (folder / "past").touch()
            return self.head(total.mul_(100))

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    Model()(torch.full((2, 4), tiny.rank() + 1.0)).sum().backward()


@pytest.mark.every_version
@on_both_devices
def test_a_functional_collective_s_result_is_read_when_the_job_waits(device, tmp_path):
    trace = run(overlaps_a_collective, tmp_path, ranks=2, trace=tmp_path / "t", device=device).trace
    own = [one for one in records(trace, "tensor") if (one["rank"], one["site"]) == (0, "summed")]
    output = next(one for one in own if one["tensor"]["name"] == "output")
    results = [one for one in records(trace, "tensor_result") if one["rank"] == 0]
    print_ = next(one for one in results if one["id"] == output["id"])["tensor_result"][
        "fingerprint"
    ]
    assert (print_["min"], print_["max"]) == (3, 3)
    result = report("explain", trace)
    assert result["verdict"] == "ok", headline(result)


def meets_an_error_in_a_hook(message):
    def start_copy(_):
        raise RuntimeError(message)

    devices.start_copy = start_copy
    return tiny.plain()


def test_an_error_of_the_job_s_launch_that_a_hook_happens_to_read_reaches_the_job(tmp_path):
    message = "CUDA error: invalid configuration argument"
    job = run(meets_an_error_in_a_hook, message, trace=tmp_path, check=False)
    assert job.codes == [1]
    assert "stops recording" not in job.output
    assert message in report("explain", tmp_path)["findings"][0]["message"]


@pytest.mark.parametrize("message", ["CUDA error: out of memory", "some other trouble"])
def test_an_error_of_the_hooks_own_does_not(message, tmp_path):
    job = run(meets_an_error_in_a_hook, message, trace=tmp_path, check=False)
    assert job.codes == [0]
    assert "stops recording" in job.output


def blocks_within_the_library():
    """The pool that a tensor may lend to its fingerprint stands in for a launch that blocks."""
    tiny.Model()(tiny.batch(0))
    libc, writer = ctypes.CDLL(None), _process.session.writer
    semaphore = ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    values = torch.ones(1024, 4096)
    axes = [(size, stride) for size, stride in zip(values.shape, values.stride(), strict=True)]
    described = [_abi.Axis(ctypes.sizeof(_abi.Axis), 1 - i, *axis) for i, axis in enumerate(axes)]
    tensor = _abi.Tensor(ctypes.sizeof(_abi.Tensor), data=values.data_ptr(), dtype=1, axis_count=2)
    tensor.axes = (_abi.Axis * 2)(*described)
    tensor.run_tasks = ctypes.cast(libc.sem_wait, ctypes.c_void_p)
    tensor.pool = ctypes.addressof(semaphore)
    at = _process.session.here()
    blocked = threading.Thread(target=writer.tensor, args=(at, tensor), daemon=True)
    blocked.start()
    blocked.join(0.5)
    return blocked.is_alive()


def test_other_threads_run_and_the_process_can_exit_while_a_launch_blocks(tmp_path):
    job = run(blocks_within_the_library, trace=tmp_path, stalled=5)
    assert job.results == [True]
    assert len(records(tmp_path, "close")) == 1


def swaps_its_parameters(sharded):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    torch.__future__.set_swap_module_params_on_conversion(not sharded)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6))
    if sharded:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        loss = model(torch.arange(6).view(2, 3)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.to("cpu")
    return loss.item()


# PyTorch 2.6 cannot run FSDP2 on a CPU.
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.every_version), 2])
def test_parameters_can_be_swapped_and_keep_their_recorded_gradients(tmp_path, ranks):
    plain = run(swaps_its_parameters, ranks > 1, ranks=ranks)
    job = run(swaps_its_parameters, ranks > 1, ranks=ranks, trace=tmp_path)
    assert job.results == plain.results
    gradients = [
        one for one in records(tmp_path, "tensor") if one["tensor"]["name"].endswith(".grad")
    ]
    by_step = [
        [(one["site"], one["tensor"]["reduction"]) for one in gradients if one["step"] == step]
        for step in range(3)
    ]
    assert by_step[0]
    assert by_step == [by_step[0]] * 3


def test_a_job_goes_on_if_the_library_cannot_be_loaded(tmp_path):
    missing = {"RANKSCOPE_LIBRARY": str(tmp_path / "gone.so")}
    job = run(one_pass, trace=tmp_path / "trace", env=missing, check=False)
    assert (job.codes, job.results) == ([0], [(1, 2)])
    assert "is not recorded" in job.output


def one_pass():
    return tuple(torch.nn.Linear(2, 2)(torch.ones(1, 2)).shape)
