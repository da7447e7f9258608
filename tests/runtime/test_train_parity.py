"""The trainer against PyTorch."""

import math

import pytest
import torch

from tests.runtime.torch_model import TorchModel
from tests.runtime.training import SMALL, read_safetensors, train, worst_error, write_documents

PACKS = 4
# Large weights, so that attention and routing are far from uniform.
COMMON = f"{SMALL} --kv-channels 8 --vocab-size 257 --init-method-std 0.2"
DENSE = "--model tiny-dense"
BIASED_AND_TIED = "--add-qkv-bias --tie-embeddings"
MOE = "--model tiny-moe"
# More experts than a rank has tokens: experts go empty, and so do whole ranks.
SPARSE_MOE = "--num-experts 32 --moe-router-topk 1 --moe-router-pre-softmax"


def start(tmp_path, model, steps):
    """Returns the flags of a run, each step's packs, and the model that the run starts from."""
    data = tmp_path / "data.jsonl"
    packs = write_documents(data, PACKS * steps, 257)
    flags = (COMMON, model, f"--global-batch-size {PACKS} --data-path", data)
    train(tmp_path, *flags, "--steps 0 --save initial")
    batches = [packs[step * PACKS : (step + 1) * PACKS] for step in range(steps)]
    return flags, batches, TorchModel(tmp_path / "initial")


@pytest.mark.parametrize(
    ("model", "layout", "aux"),
    [
        (DENSE, "", 0),
        (DENSE, "--tp 2 --cp 2", 0),
        (DENSE, "--cp 3 --micro-batch-size 2 --attention-backend unfused", 0),
        (DENSE, "--tp 4 --make-vocab-size-divisible-by 128", 0),
        (BIASED_AND_TIED, "--tp 2 --sp --pp 2 --use-distributed-optimizer", 0),
        ("--qk-layernorm", "--tp 2 --cp 2 --cp-comm-type a2a --recompute-granularity full", 0),
        (MOE, "", 0),
        (MOE, "--tp 2 --sp --dp 2 --ep 2 --recompute-granularity full", 0.1),
        (SPARSE_MOE, "--cp 2 --dp 2 --ep 4", 0.1),
    ],
)
def test_loss_and_every_gradient(tmp_path, model, layout, aux):
    flags, (batch,), reference = start(tmp_path, model, steps=1)
    outputs = f"--steps 1 --moe-aux-loss-coeff {aux} --save-gradients gradients"
    (step,) = train(tmp_path, *flags, layout, outputs)

    assert step["loss"] == pytest.approx(reference.backward(batch, aux), rel=1e-5)
    expected = reference.gradients()
    error, name = worst_error(read_safetensors(tmp_path / "gradients"), expected)
    assert error < 1e-5, name
    norm = math.sqrt(sum((gradient**2).sum() for gradient in expected.values()))
    assert step["grad_norm"] == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize("layout", ["", "--tp 2 --dp 2 --use-distributed-optimizer"])
def test_adamw_with_clipping_warm_up_and_decay(tmp_path, layout):
    flags, batches, reference = start(tmp_path, DENSE, steps=5)
    before = {name: weight.detach().numpy().copy() for name, weight in reference.weights.items()}
    # With a tiny epsilon, Adam turns the rounding error of a tiny gradient into a whole step.
    settings = "--lr 0.01 --weight-decay 0.1 --adam-beta2 0.95 --adam-eps 1e-4 --clip-grad 0.5"
    schedule = "--steps 5 --lr-warmup-iters 2 --lr-decay-style cosine --min-lr 0.002"
    metrics = train(tmp_path, *flags, layout, settings, schedule, "--save final")

    weights = list(reference.weights.values())
    optimizer = torch.optim.AdamW(
        [
            {"params": [weight for weight in weights if weight.dim() == 2], "weight_decay": 0.1},
            {"params": [weight for weight in weights if weight.dim() == 1], "weight_decay": 0},
        ],
        betas=(0.9, 0.95),
        eps=1e-4,
    )
    for step, batch, lr in zip(metrics, batches, [0.005, 0.01, 0.01, 0.008, 0.004], strict=True):
        assert step["lr"] == pytest.approx(lr)
        assert step["loss"] == pytest.approx(reference.backward(batch), rel=1e-5)
        norm = torch.nn.utils.clip_grad_norm_(weights, 0.5).item()
        assert norm > 0.5
        assert step["grad_norm"] == pytest.approx(norm, rel=1e-5)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()

    after = read_safetensors(tmp_path / "final/model.safetensors")
    error, name = worst_error(
        {name: after[name] - before[name] for name in before},
        {name: reference.weights[name].detach().numpy() - before[name] for name in before},
    )
    # The changes are a hundredth of the weights, which are rounded to fp32 at each step.
    assert error < 1e-4, name


@pytest.mark.parametrize(("dtype", "epsilon"), [("--bf16", 2**-8), ("--fp16", 2**-11)])
def test_low_precision_is_within_its_rounding(tmp_path, dtype, epsilon):
    flags, (batch,), reference = start(tmp_path, DENSE, steps=1)
    scale = "--initial-loss-scale 1024" if dtype == "--fp16" else ""
    layout = "--tp 2 --sp --cp 2 --steps 1 --save-gradients gradients"
    (step,) = train(tmp_path, *flags, dtype, scale, layout)

    assert step["loss"] == pytest.approx(reference.backward(batch), rel=epsilon)
    error, name = worst_error(read_safetensors(tmp_path / "gradients"), reference.gradients())
    assert epsilon / 2 < error < 16 * epsilon, name
