"""What the hooks record, the API, and the recorder's own failures."""

import pytest
import rankscope
import torch
import torch.distributed as dist
from rankscope import _abi, _settings
from torch import nn

from bench.accuracy.harness import headline, records, report
from tests.pytorch import healthy_jobs, tiny
from tests.pytorch.launch import run
from tests.pytorch.reading import first_finding
from tests.pytorch.tiny import plain


def test_programs_that_one_script_runs_in_turn_are_attempts(tmp_path):
    settings = _settings.Settings(str(tmp_path), "run")
    processes = [(0, 1), (1, 2), (0, 2), (0, 2), (1, 2)]
    attempts = [_settings.claim_attempt(settings, _settings.Identity(*p)) for p in processes]
    assert attempts == [0, 1, 1, 2, 2]


def test_each_tensor_is_recorded_once_and_linked_to_its_readers(tmp_path):
    run(plain, trace=tmp_path)
    tensors = [r for r in records(tmp_path, "tensor") if r["step"] == 1]
    ids = {(r["site"], r["tensor"]["name"]): r["id"] for r in tensors}
    assert len(ids) == len(tensors)
    # Only attention makes a new tensor between two modules.
    inputs = {site for site, name in ids if name == "input"}
    assert inputs == {
        "blocks.0.attn.proj",
        "blocks.1.attn.proj",
        "blocks.0.mlp_norm",
        "blocks.1.mlp_norm",
    }
    names = {name for site, name in ids if site == "head"}
    of_optimizer = {"weight.received_grad", "weight.exp_avg", "weight.exp_avg_sq"}
    assert names == {"output", "grad_output", "weight.grad", "weight", *of_optimizer}
    reader = next(
        r for r in records(tmp_path, "scope_begin") if (r["step"], r["site"]) == (1, "head")
    )
    assert ids["blocks.1", "output"] in reader["scope_begin"]["inputs"]
    prints = {r["id"]: r["tensor"]["fingerprint"] for r in tensors}
    assert prints[ids["blocks.0.mlp", "output"]] == prints[ids["blocks.0.mlp.2", "output"]]
    assert prints[ids["blocks.0.mlp", "output"]] != prints[ids["blocks.0", "output"]]


def wide_layer(threads):
    torch.set_num_threads(threads)
    values = torch.arange(3 * 700 * 1100).remainder(1009).view(3, 700, 1100) / 7
    nn.Sequential(nn.PReLU())(values)


def test_fingerprints_do_not_depend_on_the_number_of_threads(tmp_path):
    def outputs(threads):
        trace = run(wide_layer, threads, trace=tmp_path / str(threads)).trace
        tensors = [r["tensor"] for r in records(trace, "tensor")]
        return [tensor["fingerprint"] for tensor in tensors if tensor["name"] == "output"]

    inner, outer = outputs(1)
    assert inner["count"] == 3 * 700 * 1100
    assert inner == outer
    assert outputs(3) == [inner, outer]


def test_filters_and_levels(tmp_path):
    run(plain, trace=tmp_path / "some", steps="1", sites="*.qkv")
    tensors = records(tmp_path / "some", "tensor")
    assert {(r["step"], r["site"][-3:]) for r in tensors} == {(1, "qkv")}
    assert {"input", "output", "weight", "weight.grad"} <= {r["tensor"]["name"] for r in tensors}
    run(plain, trace=tmp_path / "events", level="events")
    assert records(tmp_path / "events", "tensor") == []
    assert report("explain", tmp_path / "events")["verdict"] == "inconclusive"
    assert report("profile", tmp_path / "events")["verdict"] == "ok"


def every_collective():
    dist.init_process_group("gloo")
    rank, x = dist.get_rank(), torch.ones(6)
    dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True).wait()
    dist.all_gather([torch.empty(6), torch.empty(6)], x)
    dist.reduce_scatter_tensor(torch.empty(3), x)
    dist.all_to_all_single(torch.empty([4, 8][rank]), x, [[2, 2], [4, 4]][rank], [2, 4])
    dist.broadcast(x, 1)
    dist.reduce(x, 0)
    dist.gather(x, None if rank else [x.clone(), x.clone()], 0)
    dist.scatter(x, None if rank else [x.clone(), x.clone()], 0)
    (dist.recv if rank else dist.send)(x, 1 - rank)
    group = dist.new_group([0, 1], group_desc="pair")
    dist._functional_collectives.all_reduce(x, "sum", group).wait()
    dist.barrier(group)
    tiny.train(nn.parallel.DistributedDataParallel(tiny.Model()))
    return x.tolist()


@pytest.mark.every_version
def test_every_collective_is_recorded_with_its_group_and_number(tmp_path):
    assert (
        run(every_collective, ranks=2, trace=tmp_path).results
        == run(every_collective, ranks=2).results
    )
    found = [r for r in records(tmp_path, "collective") if r["rank"] == 0]
    calls = [r["collective"] for r in found]
    kinds = ["ALL_REDUCE", "ALL_GATHER", "REDUCE_SCATTER", "ALL_TO_ALL"]
    kinds += ["BROADCAST", "REDUCE", "GATHER", "SCATTER"]
    expected = [(kind, "world", number) for number, kind in enumerate(kinds)]
    expected += [("SEND", "world", 0), ("ALL_REDUCE", "pair", 0), ("BARRIER", "pair", 1)]
    seen = [(c["kind"].removeprefix("COLLECTIVE_KIND_"), c["group"], c["sequence"]) for c in calls]
    assert seen[: len(expected)] == expected
    told = torch.__version__ >= "2.10"
    assert calls[0]["reduce_op"] == ("REDUCE_OP_MAX" if told else "REDUCE_OP_OTHER")
    assert ("whether a reduction is a sum" in str(report("explain", tmp_path))) != told
    assert (calls[3]["send_splits"], calls[3]["receive_splits"]) == ([2, 4], [2, 2])
    buckets = [r for r in found if r["site"] == "gradients"]
    size = sum(parameter.numel() for parameter in tiny.Model().parameters())
    assert [(r["step"], r["collective"]["send_count"]) for r in buckets] == [
        (n, size) for n in range(3)
    ]
    result = report("explain", tmp_path)
    assert result["verdict"] == "ok", headline(result)


def with_the_api(folder):
    rankscope.tensor("ignored", torch.ones(1))
    model = tiny.Model()
    with rankscope.record(folder):
        for step in (40, 41):
            with rankscope.step(step):
                logits = model(tiny.batch(step))
                with rankscope.scope("penalty"):
                    ratio = logits / (41 - step)
                    rankscope.tensor("ratio", ratio)
                ratio.sum().backward()
    model(tiny.batch(0))


def test_the_api_records_without_the_command(tmp_path):
    run(with_the_api, tmp_path)
    tensors = records(tmp_path, "tensor")
    assert {r["step"] for r in tensors} == {40, 41}
    assert {r["tensor"]["name"] for r in tensors if r["site"] == "penalty"} == {
        "ratio",
        "grad_ratio",
    }
    finding = first_finding(tmp_path)
    assert [finding[key] for key in ("step", "site", "tensor")] == [41, "penalty", "ratio"]

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    again = run(with_the_api, tmp_path, check=False)
    assert again.codes == [1]
    assert f"FileExistsError: {tmp_path} already holds a trace" in again.output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def with_a_broken_recorder():
    from rankscope.hooks.weights import Weights

    Weights.record_updated = lambda *_: 1 / 0
    return plain()


def test_an_error_in_the_recorder_stops_the_recording_and_not_the_job(tmp_path):
    job = run(with_a_broken_recorder, trace=tmp_path, check=False)
    assert (job.codes, job.results) == ([0], run(plain).results)
    assert job.output.count("stops recording, and the job goes on. ZeroDivisionError") == 1
    result = report("explain", tmp_path)
    assert result["verdict"] == "inconclusive"
    assert "everything after a point in step 0 (ZeroDivisionError" in str(result["findings"])


def on_a_device_that_lags():
    """No number reaches the host before the job's end."""
    from rankscope.hooks import devices

    copies = []

    def start_copy(numbers):
        copies.append((torch.zeros_like(numbers), numbers))
        return copies[-1][0]

    devices.start_copy = start_copy
    losses = healthy_jobs.loss_scaling_in_a_fused_optimizer()
    for host, numbers in copies:
        host.copy_(numbers)
    return losses


def test_numbers_that_a_device_delivers_late_keep_their_steps(tmp_path):
    losses = run(on_a_device_that_lags, ranks=2, trace=tmp_path).results[0]
    metrics = [r for r in records(tmp_path, "metric") if r["rank"] == 0]
    seen = {(r["step"], r["metric"]["name"]): r["metric"]["value"] for r in metrics}
    seen = {key: value for key, value in seen.items() if key[1] in ("skipped", "loss")}
    assert seen == {(0, "skipped"): 1, **{(step, "loss"): x for step, x in enumerate(losses)}}
    result = report("explain", tmp_path)
    assert result["verdict"] == "ok", headline(result)


def with_a_torch_that_sees_a_gpu():
    torch.version.cuda, torch.cuda.device_count = "13.0", lambda: 1
    library, flags = _abi.load(), []
    open_recorder = library.rankscope_open

    def open_for_the_cpu(options, handle):
        flags.append(options.flags & (_abi.OPEN_READ_DEVICES | _abi.OPEN_TRACE_KERNELS))
        options.flags &= ~flags[0]
        return open_recorder(options, handle)

    library.rankscope_open, _abi.load = open_for_the_cpu, lambda: library
    nn.Identity()(torch.ones(1))
    return flags


@pytest.mark.parametrize(("no_kernels", "flags"), [("", 4 | 8), ("1", 4)])
def test_with_a_gpu_the_library_is_asked_for_its_tensors_and_kernels(no_kernels, flags, tmp_path):
    job = run(with_a_torch_that_sees_a_gpu, trace=tmp_path, no_kernels=no_kernels)
    assert job.results == [[flags]]


def looks_up_positions():
    class Positions(nn.Embedding):
        def forward(self, tokens):
            return super().forward(torch.arange(tokens.shape[1]))

    Positions(4, 8)(torch.full((2, 4), 70)).sum().backward()


def test_an_embedding_that_is_given_tokens_need_not_look_them_up(tmp_path):
    run(looks_up_positions, trace=tmp_path)
    assert report("explain", tmp_path)["verdict"] == "ok"
