"""Writes logs in the shapes that PyTorch, Megatron and TransformerEngine print."""

# Log lines are as long as programs print them.
# ruff: noqa: E501

SITE = "/opt/env/lib/python3.11/site-packages"
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted} GiB. GPU 3 has a total "
    "capacity of 79.10 GiB of which {free} GiB is free. Including non-PyTorch memory, this process "
    "has {in_use} GiB memory in use. Of the allocated memory {allocated} GiB is allocated by "
    "PyTorch, and {unused} GiB is reserved by PyTorch but unallocated."
)
FULL = OOM.format(wanted="2.00", free="1.00", in_use="78.00", allocated="76.00", unused="0.30")
NO_BACKEND = "ValueError: No dot product attention backend is available for the provided inputs."
PEER_CLOSED = (
    "RuntimeError: [/src/gloo/transport/tcp/pair.cc:534] Connection closed by peer [::1]:9"
)
ASSERTION = (
    "/src/aten/src/ATen/native/cuda/Indexing.cu:1289: indexSelectLargeIndex: block: [{},0,0], "
    "thread: [{},0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
)


def tagged(rank, text):
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def traceback(rank, error, path="model/layers.py", function="forward", depth=2):
    frames = [("/job/train.py", 7, "<module>")]
    frames += [(f"{SITE}/torch/nn/modules/module.py", 1750, "_call_impl")] * depth
    frames += [(f"{SITE}/{path}", 120, function)]
    body = "".join(f'  File "{p}", line {n}, in {f}\n    return call(x)\n' for p, n, f in frames)
    return tagged(rank, f"Traceback (most recent call last):\n{body}{error}")


def settings(**values):
    return "".join(f"  {key} {'.' * (48 - len(key))} {value}\n" for key, value in values.items())


def step(number, total=1000, loss="2.301E+00", norm="1.250", nans=0):
    return (
        f" [2025-03-01 10:00:00] iteration {number:8}/{total:8} | consumed samples: {number * 8:10} "
        f"| elapsed time per iteration (ms): 812.4 | learning rate: 1.0E-05 | lm loss: {loss} | "
        f"loss scale: 1.0 | grad norm: {norm} | number of skipped iterations:   0 | "
        f"number of nan iterations: {nans:3} |\n"
    )


def steps(first, last, total=1000):
    return "".join(step(number, total) for number in range(first, last + 1))


def hf_steps(*pairs):
    return "".join(
        f"{{'loss': {loss}, 'grad_norm': {norm}, 'learning_rate': 1e-05, 'epoch': 0.{i}}}\n"
        for i, (loss, norm) in enumerate(pairs)
    )


def torchrun(local, code, first_rank=0, size=8, summary=True):
    """The launcher's last words after one of its processes failed."""
    head = "0301 10:00:05.100000 77 torch/distributed/elastic/multiprocessing/api.py:897]"
    text = "".join(
        f"W{head} Sending process {500 + other} closing signal SIGTERM\n"
        for other in range(size)
        if other != local
    )
    text += f"E{head} failed (exitcode: {code}) local_rank: {local} (pid: {500 + local}) of "
    text += "binary: /opt/env/bin/python\n"
    if not summary:
        return text
    error = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
    text += traceback(None, error, "torch/distributed/launcher/api.py", "launch_agent", 0)
    return text + (
        "Failures:\n  <NO_OTHER_FAILURES>\nRoot Cause (first observed failure):\n[0]:\n"
        "  time      : 2025-03-01_10:00:05\n  host      : node-b\n"
        f"  rank      : {first_rank + local} (local_rank: {local})\n"
        f"  exitcode  : {code} (pid: {500 + local})\n  error_file: <N/A>\n"
    )


def timeout(rank, member=None, group="0(default_pg)", sequence=91, call="ALLREDUCE", size=15):
    member = rank if member is None else member
    head = f"[rank{rank}]:[E301 10:00:00.123456789 ProcessGroupNCCL.cpp:632]"
    return (
        f"{head} [Rank {member}] Watchdog caught collective operation timeout: WorkNCCL("
        f"SeqNum={sequence}, OpType={call}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) "
        "ran for 600031 milliseconds before timing out.\n"
        f"{head} [PG ID {group[0]} PG GUID {group} Rank {member}] Timeout at NCCL work: {sequence}, "
        f"last enqueued NCCL work: {sequence}, last completed NCCL work: {sequence - 1}.\n"
        f"{head} [Rank {member}] To avoid data inconsistency, we are taking the entire process "
        "down.\n"
    )


def timeouts(ranks):
    return "".join(timeout(rank) for rank in ranks)


def dump_signal(rank, sender, enqueued, completed):
    return (
        f"[rank{rank}]:[E301 10:00:01.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal due to a collective timeout from  rank {sender} and "
        f"we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last "
        f"completed NCCL work: {completed}.This is most likely caused by incorrect usages\n"
    )


def attention_config(**changes):
    config = {
        "transformer_engine_version": "2.8.0",
        "compute_capability": "sm90",
        "flash_attn_version": "not installed",
        "flash_attn_3_version": "not installed",
        "cudnn_version": "9.1.0",
        "qkv_dtype": "torch.bfloat16",
        "qkv_layout": "thd_thd_thd",
        "num_heads": 16,
        "num_gqa_groups": 2,
        "max_seqlen_q": 2048,
        "max_seqlen_kv": 2048,
        "head_dim_qk": 256,
        "head_dim_v": 256,
        "attn_mask_type": "padding_causal",
        "window_size": (-1, 0),
        "core_attention_bias_type": "no_bias",
        "pad_between_seqs": False,
        "attention_dropout": 0.0,
        "context_parallel": False,
        "deterministic": False,
        "is_training": True,
        "fp8": False,
    }
    text = repr(config | changes).replace("'torch.bfloat16'", "torch.bfloat16")
    return f"DEBUG:DotProductAttention:Running with config={text}\n"


def no_backend(ranks=4, **changes):
    logged = attention_config(**changes) + "".join(
        f"DEBUG:DotProductAttention:{line}\n"
        for line in (
            "Disabling UnfusedDotProductAttention for qkv_format = thd",
            "Disabling FusedAttention as no backend supports the provided input",
            "Selected backend = NoBackend",
        )
    )
    return logged * ranks + "".join(traceback(r, NO_BACKEND, depth=48) for r in range(ranks))


def rope_under_cp():
    error = (
        "RuntimeError: /src/transformer_engine/common/fused_rope/fused_rope.cu:241 in function "
        "fused_rope_thd_forward_launcher: CUDA Error: invalid configuration argument"
    )
    text = settings(context_parallel_size=2, world_size=8)
    return text + traceback(6, error, "transformer_engine/pytorch/rope.py") + torchrun(6, 1)


def wrong_tokenizer():
    error = "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
    return (
        settings(data_path="['/data/web_text_document']", world_size=2)
        + " > padded vocab (size: 32005) with 123 dummy tokens (new size: 32128)\n"
        + "".join(ASSERTION.format(block, thread) for block in range(10) for thread in range(32))
        + traceback(1, error, "megatron/core/tensor_parallel/layers.py")
        + torchrun(1, 1, size=2)
    )


def dead_rank(first_rank=0):
    text = settings(context_parallel_size=2, world_size=64) + steps(1, 6)
    return text + traceback(first_rank + 4, PEER_CLOSED) + torchrun(5, -11, first_rank)
