import csv
import gzip
import json
from collections import defaultdict

import numpy as np
import pytest
import rankscope as package
from safetensors.numpy import load_file

from bench.accuracy.harness import rankscope, records
from tests.viewer.foreign import gpu_trace, refusal

ONE = "--steps 1 --level full"
SHARDED = ONE + " --tp 2 --cp 2 --sp"


def export(trace, form, path, *flags):
    result = rankscope("export", trace, "--format", form, "-o", path, *flags)
    assert result.returncode == 0, result.stderr
    return path


def slices(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [event for event in json.loads(data)["traceEvents"] if event["ph"] == "X"]


def test_perfetto_slices_nest_and_cover_every_scope(trace_of, tmp_path):
    trace = trace_of(SHARDED)
    events = slices(export(trace, "perfetto", tmp_path / "run.json.gz"))
    assert len(events) == len(records(trace, "scope_begin")) + len(records(trace, "collective"))
    assert {event["pid"] for event in events} == {1, 2, 3, 4}
    open_ends = defaultdict(list)
    for event in sorted(events, key=lambda one: (one["ts"], -one["dur"])):
        start = round(event["ts"] * 1000)
        ends = open_ends[event["tid"]] = [end for end in open_ends[event["tid"]] if end > start]
        ends.append(start + round(event["dur"] * 1000))
        assert ends[-1] == min(ends)


def test_perfetto_puts_hosts_on_one_clock(tmp_path):
    for rank in range(2):
        trace = gpu_trace(rank, 2, 2, (200, 500), clock_us=rank * 7_000_000)
        (tmp_path / f"{rank}.json").write_text(json.dumps(trace))
    events = slices(export(tmp_path, "perfetto", tmp_path / "out.perfetto"))
    gemms = [event for event in events if event["name"] == "gemm<float>"]
    starts = {pid: [one["ts"] for one in gemms if one["pid"] == pid] for pid in (1, 2)}
    assert starts[1] == starts[2] == [starts[1][0], starts[1][0] + 1000]
    assert gemms[0]["args"]["grid"] == [4, 2, 1]


def test_sharded_tensors_come_out_as_one_rank_computes_them(trace_of):
    one, sharded = package.load(trace_of(ONE)), package.load(trace_of(SHARDED))
    assert sharded.info["ranks"] == 4
    for site, name in [("layers.1.attn.qkv", "output"), ("layers.1.mlp.fc2", "weight.grad")]:
        expected = one.tensor(site, name, step=0)
        assert np.abs(expected).max() > 1e-4
        np.testing.assert_allclose(sharded.tensor(site, name, step=0), expected, atol=1e-5)
    (tokens,) = sharded.tensors("batch", "tokens", step=0)
    assert (tokens.values.dtype, tokens.rank, tokens.missing) == (np.int64, None, None)
    np.testing.assert_array_equal(tokens, one.tensor("batch", "tokens", step=0))
    assert tokens.rows[:2].tolist() == [[0, 0, 0], [0, 1, 0]]
    piece = sharded.tensors("batch", "tokens", step=0, rank=3)[0]
    dumped = sharded.records("values", rank=3, step=0, site="batch")
    assert piece.values.ravel().tolist() in [record["elements"] for record in dumped]


def test_load_gives_metrics_and_clear_errors(trace_of, tmp_path):
    run = package.load(trace_of())
    assert run.metric("loss").tolist() == [(0, run.info["first_loss"]), (1, run.info["last_loss"])]
    with pytest.raises(RuntimeError, match="--level full"):
        run.tensor("layers.1.attn.qkv", step=0)
    with pytest.raises(RuntimeError, match="no step 9"):
        run.tensors(step=9)
    with pytest.raises(RuntimeError, match="does not exist"):
        package.load(tmp_path / "nothing")


def test_safetensors_and_npy_agree(trace_of, tmp_path):
    trace = trace_of(SHARDED)
    chosen = ("--step", 0, "--site", "[be]*")
    arrays = load_file(export(trace, "safetensors", tmp_path / "t.safetensors", *chosen))
    folder = export(trace, "npy", tmp_path / "npy", *chosen)
    assert {path.stem for path in folder.glob("*.npy")} == set(arrays)
    assert {array.dtype.name for array in arrays.values()} == {"float32", "int64"}
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.load(folder / f"{name}.npy"), array, strict=True)
    single = export(trace, "npy", tmp_path / "one.npy", "--site", "batch", "--tensor", "tokens")
    np.testing.assert_array_equal(np.load(single), arrays["step0-data-batch-tokens"])


def test_csv_tables_hold_the_records(trace_of, tmp_path):
    trace = trace_of(SHARDED)
    folder = export(trace, "csv", tmp_path / "tables")
    kinds = {"tensors": "tensor", "metrics": "metric", "collectives": "collective"}
    for path in folder.iterdir():
        head, *rows = csv.reader(path.read_text().splitlines())
        assert {len(row) for row in rows} == {len(head)}
        if path.stem in kinds:
            assert len(rows) == len(records(trace, kinds[path.stem]))
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    losses = {float(row["value"]) for row in rows if row["metric"] == "loss"}
    assert losses == {package.load(trace).info["first_loss"]}


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" @A1", "' @A1"),
        ("1.10", "'1.10"),
        ('a,"b"\n', 'a,"b"\\n'),
        ("层", "层"),
    ],
)
def test_text_stays_text(tmp_path, name, cell):
    source = tmp_path / "in.json"
    source.write_text(json.dumps(gpu_trace()).replace('"aten::mm"', json.dumps(name)))
    table = export(source, "csv", tmp_path / "out.csv", "--table", "kernels")
    assert next(csv.DictReader(table.read_text().splitlines()))["site"] == cell
    events = slices(export(source, "perfetto", tmp_path / "out.json"))
    assert name.replace("\n", "\\n") in {event["name"] for event in events}


def test_export_replaces_nothing_unasked_and_leaves_nothing_when_it_fails(trace_of, tmp_path):
    start = ("export", trace_of(), "--format")
    kept = tmp_path / "kept.json"
    kept.write_text("mine")
    assert "--overwrite" in refusal(*start, "perfetto", "-o", kept)
    assert "not empty" in refusal(*start, "csv", "-o", tmp_path)
    assert "no rank 5" in refusal(*start, "perfetto", "-o", kept, "--overwrite", "--rank", 5)
    assert "no format" in refusal(*start, "xlsx", "-o", tmp_path / "new")
    assert "no table" in refusal(*start, "csv", "--table", "x", "-o", tmp_path / "new")
    assert "one array" in refusal(*start, "npy", "-o", tmp_path / "new.npy")
    assert "no recorded tensor" in refusal(*start, "npy", "--site", "x", "-o", tmp_path / "new")
    assert (list(tmp_path.iterdir()), kept.read_text()) == ([kept], "mine")
    assert slices(export(trace_of(), "perfetto", kept, "--overwrite"))
