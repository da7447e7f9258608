"""Draws an ordinary training job, and perhaps a cause for a spike, from a seed."""

import dataclasses
import math

CAUSES = ("sample", "schedule", "activation", "attention", "router", "rank")
GRADUAL = ("activation", "attention", "router")
LANGUAGES = ("grammar", "text", "tagging")
TASKS = (*LANGUAGES, "classes", "regression")
RATES = {"AdamW": 6e-3, "Adam": 6e-3, "RMSprop": 2e-3, "Adagrad": 5e-2, "SGD": 5e-2}
# Batches whose loss is steady enough for a moderate rise to stand out.
STEADY = (24, 32, 48, 64)
BAD_SAMPLES = (
    *((task, kind) for task in ("grammar", *LANGUAGES) for kind in ("tokens", "labels")),
    *((task, kind) for task in ("classes", "regression") for kind in ("outlier", "labels")),
)
# Healthy seeds take these in turn, so that any dozen has them all. Each also comes by chance.
FEATURES = (
    {"warm_up": 60, "schedule": "cosine"},
    {"precision": "fp16"},
    {"tuning": "lora"},
    {"tuning": "frozen"},
    {"blocks": ("experts",)},
    {"task": "classes", "blocks": ("mlp",), "norm": "BatchNorm1d"},
    {"dropout": 0.1, "precision": "bf16"},
    {"microbatches": 2, "evaluates_every": 50},
    {"epochs": 8},
    {"schedule": "restarts"},
    {"batch_grows_at": 150},
    {"task": "text", "blocks": ("attention", "mlp")},
)


@dataclasses.dataclass(frozen=True)
class Job:
    seed: int
    task: str
    steps: int
    blocks: tuple[str, ...]
    width: int
    norm: str
    final_norm: bool
    activation: str
    attention: str
    top_k: int
    dropout: float
    label_smoothing: float
    tuning: str
    precision: str
    optimizer: str
    lr: float
    schedule: str
    warm_up: int
    clip: float  # 0 for none, as below.
    ranks: int
    wrapper: str
    rows: int  # Of a microbatch on one rank.
    microbatches: int
    batch_grows_at: int
    epochs: int
    evaluates_every: int

    @property
    def batch(self):
        return self.rows * self.microbatches * self.ranks

    def on_one_rank(self):
        return dataclasses.replace(self, ranks=1, wrapper="", rows=self.rows * self.ranks)


@dataclasses.dataclass(frozen=True)
class Fault:
    cause: str
    kind: str
    step: int  # The first whose forward pass, or for a schedule whose update, has it.
    steps: int
    size: float
    site: str = ""
    rank: int | None = None
    sample: int | None = None
    backward: bool = False
    undone: bool = False  # Weights that drifted are put right again at the end.

    @property
    def end(self):
        return self.step + self.steps


def between(rng, low, high):
    """Evenly on a logarithmic scale."""
    return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.3g}")


def draw_job(rng, batches=(8, 16, 32, 48), **given):
    """`batches` count sequences. Of samples that are one vector, a batch has four times as many."""

    def draw(name, *options):
        return given.setdefault(name, rng.choice(options))

    task = draw("task", *TASKS)
    blocks = [("mlp",), ("mlp",), ("mlp", "mlp"), ("experts",)]
    if task in LANGUAGES:
        blocks = [("attention",), ("attention", "mlp"), *(blocks if task != "tagging" else [])]
    draw("blocks", *blocks)
    ranks = draw("ranks", *[1] * 21, *[2] * 8, 3)
    precision = draw("precision", "fp32", "fp32", "fp32", "bf16", "bf16", "fp16")
    shards = precision != "fp16" and rng.random() < 0.2
    draw("wrapper", "" if ranks == 1 else "fsdp" if shards else "ddp")
    microbatches = draw("microbatches", *[1] * 7, 2)
    batch = rng.choice(batches) * (1 if task in LANGUAGES else 4)
    draw("rows", max(batch // (ranks * microbatches), 2))
    optimizer = draw("optimizer", "AdamW", "AdamW", "AdamW", "SGD", *RATES)
    draw("lr", between(rng, RATES[optimizer] / 2, RATES[optimizer] * 1.5))
    draw("seed", rng.randrange(1 << 30))
    draw("steps", 300, 300, 310, 330)
    draw("width", 16, 24, 32)
    draw("norm", "LayerNorm", "RMSNorm", "" if task in LANGUAGES else "BatchNorm1d", "")
    draw("final_norm", False, True)
    draw("activation", "GELU", "ReLU", "SiLU")
    draw("attention", "sdpa", "sdpa", "eager")
    draw("top_k", 1, 2)
    draw("dropout", 0, 0, 0, 0, 0.05, 0.1)
    draw("label_smoothing", 0, 0, 0.02, 0.1)
    draw("tuning", *[""] * 10, "lora", "frozen")
    draw("schedule", "constant", "cosine", "cosine", "linear", "stairs", "restarts")
    draw("warm_up", 0, 10, 30, 60)
    draw("clip", 0, 0, 0.5, 1.0, 5.0)
    draw("batch_grows_at", *[0] * 9, rng.randrange(60, 250))
    draw("epochs", *[0] * 6, rng.randrange(3, 12))
    draw("evaluates_every", 0, 0, 0, 40, 100)
    return Job(**given)


def draw_healthy(rng, seed):
    if seed % 40 != 23:
        return draw_job(rng, **FEATURES[seed % len(FEATURES)])
    tuning, lr = rng.choice([("frozen", 2e-4), ("lora", 2e-3)])
    small = {"ranks": 1, "rows": 8, "microbatches": 1, "batch_grows_at": 0, "precision": "fp32"}
    return draw_job(
        rng, task="pretrained", blocks=(), tuning=tuning, optimizer="AdamW", lr=lr, **small
    )


def _site_of(rng, job, block):
    return rng.choice([f"blocks.{i}.{block}" for i, b in enumerate(job.blocks) if b == block])


def _start(rng, job, steps):
    return rng.randrange(100, job.steps - steps - 25)


def _bad_sample(rng):
    task, kind = rng.choice(BAD_SAMPLES)
    # A last norm would hide an outlier.
    given = {"final_norm": False} if kind == "outlier" else {}
    job = draw_job(rng, (3, 4, 6), task=task, **given)
    sample = rng.randrange(job.rows * job.ranks * job.microbatches)
    size = between(rng, 8, 200)
    step = _start(rng, job, 1)
    return job, Fault("sample", kind, step, 1, size, rank=sample % job.ranks, sample=sample)


def _schedule(rng):
    if rng.random() < 0.3:  # Without a warm-up, and often from a higher peak.
        job = draw_job(rng, schedule=rng.choice(["cosine", "linear", "stairs"]))
        step = rng.randrange(180, job.steps - 25)
        return job, Fault("schedule", "restart", step, job.steps - step, between(rng, 1, 30))
    job = draw_job(rng)
    steps = rng.choice([1, 3, 10, 30, job.steps])
    step = _start(rng, job, min(steps, 30))
    return job, Fault("schedule", "jump", step, steps, between(rng, 10, 300))


def _drift(rng, job, cause, kind, steps, size, site):
    step = _start(rng, job, steps)
    return job, Fault(cause, kind, step, steps, size, site, undone=rng.random() < 0.4)


def _activation(rng):
    task = rng.choice(TASKS)
    options = [("attention", "mlp")] * (task in LANGUAGES)
    options += [("mlp",), ("mlp", "mlp")] * (task != "tagging")
    job = draw_job(rng, STEADY, task=task, blocks=rng.choice(options), tuning="")
    kind, site = rng.choice(["all channels", "few channels"]), _site_of(rng, job, "mlp")
    return _drift(rng, job, "activation", kind, rng.randint(40, 90), between(rng, 50, 3000), site)


def _attention(rng):
    blocks = rng.choice([("attention",), ("attention", "mlp")])
    # The languages are learnt about as well with attention that has hardened.
    job = draw_job(rng, STEADY, task="tagging", blocks=blocks, tuning="")
    kind, site = rng.choice(["queries", "queries and keys"]), _site_of(rng, job, "attention")
    return _drift(rng, job, "attention", kind, rng.randint(40, 90), between(rng, 100, 1e4), site)


def _router(rng):
    task = rng.choice(["grammar", "text", "classes", "regression"])
    job = draw_job(rng, STEADY, task=task, blocks=("experts",), tuning="")
    site = "blocks.0.experts.router"
    return _drift(rng, job, "router", "bias", rng.randint(5, 60), between(rng, 8, 40), site)


def _rank(rng):
    job = draw_job(rng, ranks=rng.choice([*[2] * 7, 3]), tuning="")
    backward = rng.random() < 0.4
    inside = {"mlp": ["up", "act", "down"], "attention": ["qkv", "proj"], "experts": []}
    sites = ["head"] if backward else ["head", "stem"]
    for i, block in enumerate(job.blocks):
        sites += [f"blocks.{i}.{block}", *(f"blocks.{i}.{block}.{name}" for name in inside[block])]
    kind = rng.choice(["scale", "noise", "few elements"])
    size = between(rng, 5, 200) * (20 if kind == "few elements" else 1) * (5 if backward else 1)
    steps, rank = rng.choice([1, 1, 2, 4]), rng.randrange(job.ranks)
    step = _start(rng, job, steps)
    return job, Fault("rank", kind, step, steps, size, rng.choice(sites), rank, backward=backward)


def draw_spike(rng, seed):
    """The job and its fault. The seed alone decides the cause, so redraws keep the shares equal."""
    draws = (_bad_sample, _schedule, _activation, _attention, _router, _rank)
    return draws[seed % len(CAUSES)](rng)
