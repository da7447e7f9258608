"""The trainer against Hugging Face transformers, on the same checkpoint and data.

transformers runs each document alone, so the reference shares neither packing nor layout with us.
"""

import json
import os
import random
import subprocess

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors_torch = pytest.importorskip("safetensors.torch")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = -100
PAD = 3
SEQ_LENGTH = 48
# No pack has room for the next one's first document. One step is one epoch.
PACKS = [[17, 1, 25], [48], [30, 2, 9], [11]]

SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# With a head size of 16, this keeps one frequency, blends one and scales the rest.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": ("llama", {"head_dim": 16, "rope_parameters": LLAMA3_ROPE, "pad_token_id": PAD}),
    "llama-biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "pad_token_id": PAD,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.5},
        },
    ),
    "qwen2": ("qwen2", {"rms_norm_eps": 1e-2, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 12, "attention_bias": True}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "head_dim": 8, "norm_topk_prob": True}),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        {**EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
}
LAYOUTS = {
    "llama": "--tp 2 --cp 2",
    "llama-biases": "--tp 2 --sp --pp 2",
    "qwen2": "--dp 2 --cp 2 --cp-comm-type a2a",
    "qwen3": "--tp 4 --micro-batch-size 2 --recompute-granularity full",
    "qwen3-moe": "--tp 2 --sp --cp 2 --ep 4",
    "qwen3-moe-mixed": "--pp 2 --dp 2 --ep 2",
}


def make_model(name):
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # The usual zero biases, unit norms and tiny matrices would hide most mistakes.
    torch.manual_seed(0)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in key else 0, 0.15)
    return model


def load_model(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def make_packs():
    """Documents with an ignored prompt and scattered ignored labels. Padding ids are inputs too."""
    generator = random.Random(0)

    def document(length):
        ids = [generator.randrange(SIZES["vocab_size"]) for _ in range(length)]
        ids[length // 2] = PAD
        prompt = generator.randrange(length // 2 + 1)
        labels = [IGNORED if i < prompt or i % 7 == 6 else token for i, token in enumerate(ids)]
        return {"input_ids": ids, "labels": labels}

    return [[document(length) for length in pack] for pack in PACKS]


def train(folder, model, packs, flags, seq_length=SEQ_LENGTH):
    """Returns the loss of each step."""
    data, metrics = folder / "data.jsonl", folder / "metrics.jsonl"
    data.write_text("".join(json.dumps(document) + "\n" for pack in packs for document in pack))
    command = ["rankscope-train", "--model", model, "--data-path", data, "--metrics", metrics]
    command += ["--seq-length", seq_length, "--global-batch-size", len(packs), *flags]
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=280, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


def reference_loss(model, packs):
    documents = [document for pack in packs for document in pack]
    counted = sum(label != IGNORED for document in documents for label in document["labels"][1:])
    return sum(
        model(
            input_ids=torch.tensor([document["input_ids"]]),
            labels=torch.tensor([document["labels"]]),
            num_items_in_batch=counted,
            use_cache=False,
        ).loss
        for document in documents
    )


def megatron_aux_loss(model, pack):
    """Megatron's term for one microbatch, from the router logits of transformers."""
    experts, k = model.config.num_experts, model.config.num_experts_per_tok
    outputs = [
        model(torch.tensor([document["input_ids"]]), output_router_logits=True).router_logits
        for document in pack
    ]
    total = 0
    for layer in zip(*outputs, strict=True):
        probabilities = torch.cat(layer).softmax(-1)
        counts = probabilities.topk(k).indices.flatten().bincount(minlength=experts)
        total += experts / (k * len(probabilities) ** 2) * (counts * probabilities.sum(0)).sum()
    return total


def reference_gradients(model):
    """Under the names of a checkpoint, which has a matrix for each expert."""
    gradients = {}
    for name, parameter in model.named_parameters():
        prefix, _, fused = name.partition("experts.")
        if not fused:
            gradients[name] = parameter.grad
            continue
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for expert, gradient in enumerate(parameter.grad):
            for part, piece in zip(parts, gradient.chunk(len(parts)), strict=True):
                gradients[f"{prefix}experts.{expert}.{part}.weight"] = piece
    return gradients


def check_first_step(folder, model, flags=(), aux_coefficient=0):
    """Compares the loss and every gradient on the checkpoint in folder/model."""
    packs = make_packs()
    saved = folder / "gradients.safetensors"
    flags = [*flags, "--steps", 1, "--save-gradients", saved]
    [loss] = train(folder, folder / "model", packs, flags)

    objective = reference_loss(model, packs)
    assert loss == pytest.approx(objective.item(), rel=1e-5)
    if aux_coefficient:
        aux_loss = sum(megatron_aux_loss(model, pack) for pack in packs) / len(packs)
        objective = objective + aux_coefficient * aux_loss
    objective.backward()

    ours, theirs = safetensors_torch.load_file(saved), reference_gradients(model)
    assert {name: g.shape for name, g in ours.items()} == {
        name: g.shape for name, g in theirs.items()
    }
    errors = {name: ((ours[name] - g).norm() / g.norm()).item() for name, g in theirs.items()}
    print(f"largest relative error of a gradient: {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error <= 1e-5} == {}


@pytest.mark.parametrize("parallel", [False, True], ids=["one-rank", "four-ranks"])
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_every_gradient(tmp_path, name, parallel):
    model = make_model(name)
    model.save_pretrained(tmp_path / "model")
    check_first_step(tmp_path, model, LAYOUTS[name].split() if parallel else [])


@pytest.mark.parametrize(
    ("name", "layout"),
    [("qwen3-moe-mixed", ""), ("qwen3-moe", LAYOUTS["qwen3-moe"])],
    ids=["one-rank", "four-ranks"],
)
def test_auxiliary_loss(tmp_path, name, layout):
    model = make_model(name)
    model.save_pretrained(tmp_path / "model")
    flags = [*layout.split(), "--moe-aux-loss-coeff", 0.1]
    check_first_step(tmp_path, model, flags, aux_coefficient=0.1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sharded_16_bit_checkpoint_with_fused_experts(tmp_path, dtype):
    folder = tmp_path / "model"
    model = make_model("qwen3-moe").to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="20KB", save_original_format=False)
    stored = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored
    assert len(set(stored.values())) > 1
    check_first_step(tmp_path, load_model(folder))


def test_documents_without_labels_are_cut_after_shifting(tmp_path):
    model = make_model("llama")
    model.save_pretrained(tmp_path / "model")
    ids = random.Random(0).choices(range(SIZES["vocab_size"]), k=70)
    first, second = {"input_ids": ids[:30]}, {"input_ids": ids[30:]}
    [loss] = train(tmp_path, tmp_path / "model", [[first], [second]], ["--steps", 1])

    # The last token of the first pack still predicts the first of the second.
    pieces = [ids[:30], ids[30 : SEQ_LENGTH + 1], ids[SEQ_LENGTH:]]
    documents = [{"input_ids": piece, "labels": piece} for piece in pieces]
    assert loss == pytest.approx(reference_loss(model, [documents]).item(), rel=1e-5)


@pytest.mark.parametrize("name", [*MODELS, "tiny-dense", "tiny-moe"])
def test_transformers_loads_what_we_save(tmp_path, name):
    source, saved, packs = name, tmp_path / "saved", make_packs()
    if name in MODELS:
        source = tmp_path / "model"
        make_model(name).save_pretrained(source)
    layout = LAYOUTS[name].split() if name in ("llama-biases", "qwen3-moe") else []
    train(tmp_path, source, packs, [*layout, "--steps", 2, "--save", saved])
    # From a run that never reads the checkpoint, so a setting lost in saving would show.
    [before, _, after] = train(tmp_path, source, packs, [*layout, "--steps", 3])
    assert after < 0.99 * before
    assert reference_loss(load_model(saved), packs).item() == pytest.approx(after, rel=1e-5)


@pytest.mark.skipif(
    not os.environ.get("RANKSCOPE_TEST_REAL_MODEL"),
    reason=f"set RANKSCOPE_TEST_REAL_MODEL=1 to download {REAL_MODEL} (270 MB)",
)
@pytest.mark.parametrize("layout", ["", "--tp 3"], ids=["one-rank", "three-ranks"])
def test_loss_of_a_pretrained_model(tmp_path, layout):
    hub = pytest.importorskip("huggingface_hub")
    try:
        folder = hub.snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {REAL_MODEL}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def chat(question, answer):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        ids = tokenizer.apply_chat_template(turns)["input_ids"]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        return {"input_ids": ids, "labels": [IGNORED] * len(prompt) + ids[len(prompt) :]}

    pack = [
        chat("What is the capital of France?", "The capital of France is Paris."),
        chat("Why does ice float?", "Ice floats because it is less dense than liquid water."),
        chat("Name three colours.", "Red, green and blue are three colours."),
    ]
    length = sum(len(document["input_ids"]) for document in pack)
    [loss] = train(tmp_path, folder, [pack], [*layout.split(), "--steps", 1], seq_length=length)
    with torch.no_grad():
        expected = reference_loss(load_model(folder), [pack]).item()
    print(f"loss {loss:.7f}, against {expected:.7f}")
    assert expected < 3, "random weights would give about 11"
    assert loss == pytest.approx(expected, rel=1e-4)
