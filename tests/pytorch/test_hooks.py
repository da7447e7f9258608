"""What the hooks record, the finer mode, the API, and the recorder's own failures."""

import contextlib
import ctypes
import logging
import os
import re
import signal
import sys
import time
import types
from pathlib import Path

import pytest
import rankscope
import torch
import torch.distributed as dist
from rankscope import _abi, _settings
from torch import nn

from bench.accuracy import harness
from bench.accuracy.harness import headline, report
from tests.pytorch import healthy_jobs, tiny
from tests.pytorch.launch import records, run


def plain():
    return tiny.train(tiny.Model())


def first_finding(trace):
    return report("explain", trace)["findings"][0]


def line_of(marker):
    lines = Path(__file__).read_text().splitlines()
    return f"{__file__}:{next(n for n, line in enumerate(lines, 1) if line.endswith(marker))}"


def test_the_structs_match_the_header():
    layout = (Path(__file__).parents[1] / "recorder/abi_layout.c").read_text()
    checked = 0
    for name, body in re.findall(r"#define STRUCT Rankscope(\w+)(.*?)#undef", layout, re.DOTALL):
        fields = re.findall(r"AT\((\w+), (\d+), (\d+)\)", body)
        if struct := getattr(_abi, name, None):
            own = [
                (n, getattr(struct, n).offset, getattr(struct, n).size) for n, _ in struct._fields_
            ]
            # The header's structs may have grown at their ends.
            assert own == [(n, int(offset), int(size)) for n, offset, size in fields][: len(own)]
            checked += 1
    assert checked == len(
        [s for s in ctypes.Structure.__subclasses__() if s.__module__ == _abi.__name__]
    )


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
    assert names == {"output", "grad_output", "weight.grad", "weight"}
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
    assert calls[0]["reduce_op"] == "REDUCE_OP_MAX"
    assert (calls[3]["send_splits"], calls[3]["receive_splits"]) == ([2, 4], [2, 2])
    buckets = [r for r in found if r["site"] == "gradients"]
    size = sum(parameter.numel() for parameter in tiny.Model().parameters())
    assert [(r["step"], r["collective"]["send_count"]) for r in buckets] == [
        (n, size) for n in range(3)
    ]
    result = report("explain", tmp_path)
    assert result["verdict"] == "ok", headline(result)


def entropy_of_a_certain_token(phase):
    model = tiny.Model()

    def loss_of(step):
        logits = model(tiny.batch(step)).masked_fill(torch.arange(tiny.VOCABULARY) == 0, -torch.inf)
        chances = logits.softmax(-1)[..., step != 1 :]
        if phase == "forward":
            return (chances * chances.log()).sum()  # log of zero
        return chances.sqrt().sum()  # root of zero

    return tiny.train(model, loss_of)


@pytest.mark.parametrize(
    ("phase", "operator", "marker"),
    [("forward", "aten::log", "# log of zero"), ("backward", "aten::div", "# root of zero")],
)
def test_the_finer_mode_names_the_operator_and_its_line(phase, operator, marker, tmp_path):
    coarse = first_finding(run(entropy_of_a_certain_token, phase, trace=tmp_path / "a").trace)
    fine = first_finding(
        run(entropy_of_a_certain_token, phase, trace=tmp_path / "b", operator_steps="1").trace
    )
    for finding in (coarse, fine):
        place = [finding[key] for key in ("kind", "ranks", "step", "phase", "site")]
        assert place == ["non-finite", [0], 1, phase, "loss"]
    assert "--operator-steps 1" in coarse["advice"]
    assert (fine["evidence"]["operator"], fine["evidence"]["source"]) == (operator, line_of(marker))


def test_the_finer_mode_keeps_to_its_sites_and_raises_no_alarm(tmp_path):
    job = run(plain, trace=tmp_path, operator_sites="blocks.1")
    assert job.results == run(plain).results
    scopes = records(tmp_path, "scope_begin")
    sites = {r["site"] for r in scopes if r["scope_begin"]["name"].startswith("aten::")}
    assert "blocks.1.attn" in sites
    assert all(site.startswith("blocks.1") for site in sites)
    assert report("explain", tmp_path)["verdict"] == "ok"


def with_unwritten_buffers():
    """In this mode `torch.empty` holds NaN."""
    torch.use_deterministic_algorithms(True)

    def attend(_, query, key, value):
        result = torch.empty_like(value)
        for head in torch.arange(tiny.HEADS)[:, None]:
            result.index_copy_(1, head, value[:, head])
        return result

    tiny.Attention.attend = attend
    return healthy_jobs.fully_sharded()


def test_the_finer_mode_passes_over_buffers_that_are_still_being_filled(tmp_path):
    run(with_unwritten_buffers, ranks=2, trace=tmp_path, operator_steps="0-1")
    result = report("explain", tmp_path)
    assert result["verdict"] == "ok", headline(result)


def with_advantages_from_equal_rewards():
    model = tiny.ddp(tiny.Model())

    def loss_of(step):
        advantage = torch.zeros(()) / ((tiny.rank(), step) != (1, 1))
        return model(tiny.batch(step)).mean() * advantage  # the first use

    tiny.train(model, loss_of)


def test_the_finer_mode_does_not_blame_an_operator_that_was_given_a_nan(tmp_path):
    run(with_advantages_from_equal_rewards, ranks=2, trace=tmp_path, operator_steps="1")
    finding = first_finding(tmp_path)
    assert finding["message"].startswith("NaN enters loss on rank 1")
    assert finding["evidence"]["source"] == line_of("# the first use")
    assert finding["evidence"]["path"] == ["to rank 0 by the all-reduce over world at gradients"]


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
    assert again.codes == [0]
    assert "already holds the trace of another run" in again.output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def with_a_broken_recorder():
    from rankscope._hooks.weights import Weights

    Weights.record_updated = lambda *_: 1 / 0
    return plain()


def test_an_error_in_the_recorder_stops_the_recording_and_not_the_job(tmp_path):
    job = run(with_a_broken_recorder, trace=tmp_path, check=False)
    assert (job.codes, job.results) == ([0], run(plain).results)
    assert job.output.count("stops recording, and the job goes on. ZeroDivisionError") == 1
    assert report("explain", tmp_path)["verdict"] == "inconclusive"


def on_a_device_that_lags():
    """No number reaches the host before the job's end."""
    from rankscope._hooks import readbacks

    copies = []

    def start_copy(numbers):
        copies.append((torch.zeros_like(numbers), numbers))
        return copies[-1][0]

    readbacks.start_copy = start_copy
    losses = healthy_jobs.loss_scaling_in_a_fused_optimizer()
    for host, numbers in copies:
        host.copy_(numbers)
    return losses


def test_numbers_that_a_device_delivers_late_keep_their_steps(tmp_path):
    losses = run(on_a_device_that_lags, ranks=2, trace=tmp_path).results[0]
    metrics = [r for r in records(tmp_path, "metric") if r["rank"] == 0]
    seen = {(r["step"], r["metric"]["name"]): r["metric"]["value"] for r in metrics}
    assert seen == {(0, "skipped"): 1, **{(step, "loss"): x for step, x in enumerate(losses)}}
    result = report("explain", tmp_path)
    assert result["verdict"] == "ok", headline(result)


def with_a_torch_that_sees_a_gpu():
    torch.version.cuda, torch.cuda.device_count = "13.0", lambda: 1
    library, flags = _abi.load(), []
    open_recorder = library.rankscope_open

    def open_for_the_cpu(options, handle):
        flags.append(options.flags & (_abi.READ_DEVICES | _abi.TRACE_KERNELS))
        options.flags &= ~flags[0]
        return open_recorder(options, handle)

    library.rankscope_open, _abi.load = open_for_the_cpu, lambda: library
    nn.Identity()(torch.ones(1))
    return flags


@pytest.mark.parametrize(("no_kernels", "flags"), [("", 4 | 8), ("1", 4)])
def test_with_a_gpu_the_library_is_asked_for_its_tensors_and_kernels(no_kernels, flags, tmp_path):
    job = run(with_a_torch_that_sees_a_gpu, trace=tmp_path, no_kernels=no_kernels)
    assert job.results == [[flags]]


def dies_of(number):
    model = tiny.Model()

    def attend(*_):
        signal.raise_signal(number)  # the signal
        time.sleep(60)

    model.blocks[1].attn.attend = attend
    tiny.train(model)


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGABRT, signal.SIGTERM])
def test_a_signal_is_recorded_with_the_python_stack(number, tmp_path):
    assert run(dies_of, number, trace=tmp_path, check=False).codes == [-number]
    death = records(tmp_path, "death")[-1]
    frames = death["death"]["frames"]
    assert (death["site"], death["death"]["signal"]) == ("blocks.1.attn", number)
    assert f"{frames[0]['file']}:{frames[0]['line']}" == line_of("# the signal")
    assert [frame["function"] for frame in frames[:3]] == ["attend", "forward", "forward"]


def with_a_broken_dataset():
    model = tiny.Model()

    def collate(steps):
        return tiny.batch({0: 0, 1: 1}[steps[0]])  # the missing key

    options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(range(3), **options))

    def loss_of(step):
        tokens = next(batches)  # the user's line
        with contextlib.suppress(RuntimeError):
            model.blocks[0](torch.zeros(2, 3))
        return tiny.cross_entropy(model(tokens), tokens)

    tiny.train(model, loss_of)


def test_a_failure_between_steps_is_blamed_on_no_module(tmp_path):
    finding = first_finding(run(with_a_broken_dataset, trace=tmp_path, check=False).trace)
    place = [finding[key] for key in ("kind", "step", "phase", "site")]
    assert place == ["exception", 1, None, "script"]
    line = line_of("# the missing key").rpartition(":")[2]
    assert finding["message"].endswith(f'KeyError: 2 (File "{__file__}", line {line}, in collate)')
    assert line_of("# the user's line") in harness.rankscope("explain", tmp_path).stdout


def runs_out_of_memory():
    model = tiny.Model()
    model.blocks[0].attn.attend = lambda *_: torch.empty(1 << 60, dtype=torch.uint8)
    tiny.train(model)


def test_running_out_of_memory_is_told_from_other_exceptions(tmp_path):
    finding = first_finding(run(runs_out_of_memory, trace=tmp_path, check=False).trace)
    assert (finding["kind"], finding["site"]) == ("out-of-memory", "blocks.0.attn")


def with_attention_dropout():
    model = tiny.Model()
    attend = nn.functional.scaled_dot_product_attention
    model.blocks[1].attn.attend = lambda *heads: attend(*heads, dropout_p=0.25)
    tiny.train(model)


def test_a_silent_fallback_of_attention_is_a_warning_with_its_reason(tmp_path):
    finding = first_finding(run(with_attention_dropout, trace=tmp_path).trace)
    assert [finding[key] for key in ("kind", "severity", "site")] == [
        *("backend-fallback", "warning", "blocks.1.attn")
    ]
    assert finding["evidence"]["refusals.flash"] == ["dropout is 0.25, and the CPU kernel has none"]


def with_a_stand_in_for_transformer_engine(folder):
    """It logs as the real one does, which needs a GPU."""
    home = folder / "transformer_engine/pytorch/attention/dot_product_attention"
    home.mkdir(parents=True)
    (home / "utils.py").write_text(
        "import logging\n"
        "def get_attention_backend(attention_params=None):\n"
        "    logger = logging.getLogger('DotProductAttention')\n"
        "    logger.setLevel(logging.WARNING)\n"
        "    logger.debug('Disabling UnfusedDotProductAttention for qkv_format = %s', 'thd')\n"
        "    logger.debug('Disabling FusedAttention as no backend supports the provided input')\n"
        "    logger.debug('Selected backend = %s', 'NoBackend')\n"
    )
    sys.path.insert(0, os.fspath(folder))
    logging.basicConfig(level=logging.DEBUG)
    from transformer_engine.pytorch.attention.dot_product_attention import utils

    def attend(*_):
        utils.get_attention_backend(
            types.SimpleNamespace(head_dim_qk=256, qkv_layout="thd_thd_thd")
        )
        raise ValueError("No dot product attention backend is available")

    model = tiny.Model()
    model.blocks[0].attn.attend = attend
    tiny.train(model)


def test_the_refusals_of_transformer_engine_are_recorded_and_not_printed(tmp_path):
    job = run(with_a_stand_in_for_transformer_engine, tmp_path, trace=tmp_path / "t", check=False)
    assert "Disabling" not in job.output
    finding = first_finding(job.trace)
    evidence = finding["evidence"]
    assert (finding["kind"], finding["site"]) == ("no-backend", "blocks.0.attn")
    assert evidence["refusals.FlashAttention"] == ["flash-attn is not installed for this Python"]
    assert evidence["refusals.UnfusedDotProductAttention"][0].endswith("qkv_format = thd")
    assert (evidence["head_dim_qk"], evidence["versions.torch"]) == (256, torch.__version__)
