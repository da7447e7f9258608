"""Past each limit on an input comes a refusal that names it, within 1 GB of memory."""

import gzip
import json
import os
import pickle
import resource
import struct
import subprocess
import tarfile

import pytest

from tests.cuda.built import BUILD

MIB = 1 << 20
HUGE = 100 * 10**9
MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def cap():
    # A reader that ploughs on ends at the second, however busy the machine is.
    if "RANKSCOPE_SANITIZER_REPORTS" not in os.environ:
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def capped(*words):
    # On many cores, the address space of idle BLAS threads would count too.
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    command = ["rankscope", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, env=environment)


def refusal(*words):
    result = capped(*words)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result
    return result.stderr


def put(path, content, size=None):
    """With a size, the rest of the file is a hole."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    if size:
        os.truncate(path, size)
    return path


def bomb(start, filler, mebibytes, end=b""):
    """Gzip data that unpacks to `filler` over and over."""
    block = gzip.compress(filler * (MIB // len(filler)))
    return gzip.compress(start) + block * mebibytes + gzip.compress(end)


def oversized_trace(what, folder):
    subprocess.run([BUILD / "test-bin/write-oversized-trace", what, folder], check=True)
    return folder


@pytest.mark.parametrize(
    ("what", "cause"),
    [("ranks", "the limit is 1048576 ranks"), ("steps", "more than 16,777,216 steps")],
)
def test_a_trace_of_too_many_ranks_or_steps(tmp_path, what, cause):
    trace = oversized_trace(what, tmp_path / "trace")
    for words in (["explain"], ["info"], ["profile"], ["diff", trace]):
        assert cause in refusal(*words, trace)


@pytest.mark.parametrize(
    ("what", "cause"), [("chunk", "limit of 32 MiB"), ("ring", "the limit is 1 GiB")]
)
def test_a_huge_chunk_or_ring_is_left_out_and_the_run_is_not_cleared(tmp_path, what, cause):
    result = capped("explain", oversized_trace(what, tmp_path / "trace"), "--json")
    assert result.returncode == 2
    assert cause in result.stdout


def test_a_tensor_takes_only_the_memory_of_the_values_that_are_there(tmp_path):
    trace = oversized_trace("tensor", tmp_path / "trace")
    assert capped("explain", trace).returncode == capped("diff", trace, trace).returncode == 0
    assert "which is the limit" in refusal("export", trace, "--format=npy", "-o", tmp_path / "npy")


def test_a_bundle_that_unpacks_to_far_more_than_its_size(tmp_path):
    entry = tarfile.TarInfo("rankscope-bundle/a.rseg")
    entry.size = 8 * 10**9
    bundle = put(tmp_path / "b.tar.gz", bomb(entry.tobuf(tarfile.USTAR_FORMAT), b"\0", 200))
    assert "limit of 64 times its size" in refusal("explain", bundle)


def nested(depth):
    return "[" * depth + "]" * depth


def groups_of_everyone():
    groups = {str(i): {"desc": "default_pg", "ranks": "[]"} for i in range(1000)}
    return pickle.dumps({"pg_config": {**groups, "last": {"ranks": "[1000000]"}}})


def one_list_many_times():
    call = {"profiling_name": "a", "collective_seq_id": 1, "input_sizes": [[1] * 1000] * 1000}
    return pickle.dumps({"entries": [call] * 100_000})


DUMPS = {
    "size": (lambda: bomb(b"\x80\x04", b"N", 2000), "limit of 256 MiB"),
    "values": (lambda: bomb(b"\x80\x04", b"N", 10), "limit of 512 MiB"),
    "nesting": (lambda: b"\x80\x04" + b"](" * 10**7, "limit of 512 MiB"),
    "memo": (lambda: b"\x80\x04N" + b"\x94" * 3 * 10**7, "limit of 512 MiB"),
    "calls": (lambda: pickle.dumps({"entries": [None] * (MIB + 1)}), "limit of 1,048,576 calls"),
    "repeats": (one_list_many_times, "repeats its own parts beyond the limit"),
    "members": (groups_of_everyone, "limit of 4,194,304 members"),
    "JSON values": (lambda: bomb(b'{"pg_config": [', b"0,", 100, b"0]}"), "limit of 512 MiB"),
    "JSON nesting": (lambda: f'{{"pg_config": {nested(10**6)}}}', "limit of 1,024 levels"),
}


@pytest.mark.parametrize("what", DUMPS)
def test_a_flight_recorder_dump(tmp_path, what):
    content, cause = DUMPS[what]
    # Beside a sound dump: were the other only left out, its rank would be blamed.
    put(tmp_path / "trace_0", pickle.dumps({"pg_config": {}}))
    put(tmp_path / "trace_1", content())
    assert cause in refusal("explain", tmp_path)


def test_a_pickle_may_nest_deeply_within_the_limit(tmp_path):
    deep = b"\x80\x04" + b"]" * 10**6 + b"a" * (10**6 - 1) + b"."
    assert "no Flight Recorder dump" in refusal("explain", put(tmp_path / "trace_0", deep))


def profile(**info):
    return json.dumps({"distributedInfo": {"rank": 0, **info}, "traceEvents": []})


def profile_of_everyone():
    groups = [{"pg_name": str(i), "pg_size": 10**6} for i in range(1000)]
    return profile(world_size=10**6, pg_config=groups)


EVENTS = b'{"distributedInfo": {"rank": 0}, "traceEvents": ['
STEP = b'{"ph":"X","cat":"cpu_op","name":"ProfilerStep#1","ts":1,"dur":1},'
PROFILES = {
    "ranks": (lambda: profile(world_size=10**9), "limit of 1,048,576 ranks"),
    "members": (profile_of_everyone, "limit of 4,194,304 members"),
    "event": (lambda: bomb(EVENTS, b"[", 2000), "limit of 64 MiB"),
    "steps": (lambda: bomb(EVENTS, STEP, 2000), "limit of 1,048,576 steps"),
}


@pytest.mark.parametrize("what", PROFILES)
def test_a_profiler_trace(tmp_path, what):
    content, cause = PROFILES[what]
    assert cause in refusal("explain", put(tmp_path / "profile.json", content()))


def test_a_log_larger_than_memory_is_read_to_its_end(tmp_path):
    log = put(tmp_path / "job.log.gz", bomb(b"start\n", b"=", 1100, b"\nCUDA out of memory.\n"))
    result = capped("explain", log)
    assert result.returncode == 1
    assert "out-of-memory" in result.stdout


@pytest.mark.parametrize("sequences", [HUGE // 12, 2**64 - 1])
def test_an_index_that_claims_more_than_it_holds(tmp_path, sequences):
    put(tmp_path / "data.idx", b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, sequences, 1))
    put(tmp_path / "data.bin", b"\0" * 4)
    assert f"claims {sequences} sequences" in refusal("train", "--data-path", tmp_path / "data")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (lambda: f'{{"text": "{"a" * 64 * MIB}"}}', "the limit is 67108864"),
        (lambda: f'{{"input_ids": {nested(10**6)}}}', "limit of 1,024 levels"),
    ],
    ids=["size", "nesting"],
)
def test_a_record_of_training_data(tmp_path, record, cause):
    assert cause in refusal("train", "--data-path", put(tmp_path / "data.jsonl", record()))


def safetensors(header):
    return struct.pack("<Q", len(header)) + header.encode()


@pytest.mark.parametrize(
    ("name", "content", "size", "cause"),
    [
        ("config.json", "{", HUGE, "the limit is 1 MiB"),
        ("config.json", f'{{"a": {nested(10**5)}}}', None, "nested over 32 levels"),
        ("config.json", json.dumps(MODEL | {"num_hidden_layers": 10**9}), None, "1 to 4096"),
        ("model.safetensors", struct.pack("<Q", HUGE) + b"{}", None, "the limit is 33554432"),
        ("model.safetensors", safetensors(f'{{"a": {nested(10**6)}}}'), None, "too deep"),
        ("model.safetensors.index.json", "{", HUGE, "the limit is 32 MiB"),
    ],
    ids=["config size", "config nesting", "layers", "header size", "header nesting", "index size"],
)
def test_a_model_folder(tmp_path, name, content, size, cause):
    put(tmp_path / "config.json", json.dumps(MODEL))
    put(tmp_path / name, content, size)
    assert cause in refusal("train", "--model", tmp_path)


def test_a_config_may_hold_pythons_infinity_and_nan(tmp_path):
    config = put(tmp_path / "config.json", json.dumps(MODEL | {"a": [1e999, float("nan")]}))
    flags = [
        "--steps=1",
        "--seq-length=8",
        "--trace",
        tmp_path / "trace",
        "--save",
        tmp_path / "out",
    ]
    subprocess.run(["rankscope", "train", "--model", config, *flags], check=True)
    assert str(json.loads((tmp_path / "out/config.json").read_text())["a"]) == "[inf, nan]"


GROWS = "grows beyond the limit"
SCRIPTS = {
    "commands": ("{ " * 10**5, "nested over 100 deep"),
    "substitutions": ("echo " + "$(" * 10**5 + ")" * 10**5, "nested over 100 deep"),
    "recursion": ("f() { f | f; }; f", "too deeply"),
    "text": ("a=a; while :; do a=$a$a$a$a; done", GROWS),
    "array": ('a=(""); while :; do a=("${a[@]}" "${a[@]}"); done', GROWS),
    "words": ("a='x '; for i in {1..26}; do a=$a$a; done; echo $a $a", GROWS),
    "braces": ("a=(" + "{1..9999} " * 50_000 + ")", GROWS),
    "printf": ("a=x; for i in {1..22}; do a=$a$a; done; printf $a%s {1..9999}", GROWS),
    "definitions": ("while :; do while :; do f() { " + "a;" * 400_000 + " }; done; done", GROWS),
}


@pytest.mark.parametrize("what", SCRIPTS)
def test_a_launch_script(tmp_path, what):
    text, cause = SCRIPTS[what]
    assert cause in refusal("check", put(tmp_path / "train.sh", text))


def test_the_files_that_check_reads(tmp_path):
    huge = put(tmp_path / "huge.json", "{", HUGE)
    assert "the limit is 1 MiB" in refusal("check", put(tmp_path / "train.sh", "a", HUGE))
    assert "the limit is 256 MiB" in refusal("check", "--model", huge, "--tp", 2)
    assert "the limit is 16 MiB" in refusal("check", "--data-args-path", huge)
    deep = put(tmp_path / "deep.json", f'{{"a": {nested(10**6)}}}')
    assert "limit of 1,024 levels" in refusal("check", "--model", deep, "--tp", 2)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become a user without processes")
@pytest.mark.parametrize("processes", [1, 2, 3, 8])
def test_a_limit_on_processes_only_costs_threads(trace_of, processes):
    # The user keeps root's right to read the build and the trace.
    rights = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    limited = ["setpriv", "--reuid=54321", *rights, "prlimit", f"--nproc={processes}"]
    command = [*limited, "rankscope", "explain", trace_of("--tp 2")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
