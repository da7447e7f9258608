"""Uses the whole Python API of release 0.1. Its argument is a folder to work in."""

import sys
from pathlib import Path

import numpy as np
import rankscope
import torch
from rankscope.layout import PADDING, Axis, AxisRole, Placement

folder = Path(sys.argv[1])
(folder / "rules").write_text("ranks dp=*\n")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens = torch.tensor([[1, 2, 3]])
padded = Placement(
    axes=(Axis(role=AxisRole.COLUMN, extent=2, ranges=((0, 2), (PADDING, 1)), indices=None),),
    replicated_over="",
    partial_over="",
    scale=2.0,
    unknown=False,
    row_projections=False,
    infinity_allowed=False,
)

losses = []
with rankscope.record(
    folder / "trace",
    level="full",
    steps="5-",
    sites="*",
    ranks="0",
    operator_steps="",
    operator_sites="",
    rules=folder / "rules",
    kernels=False,
    max_bytes=1 << 30,
):
    for number in (5, None):
        with rankscope.step(number=number):
            logits = model(tokens)
            with rankscope.scope(name="penalty"):
                rankscope.tensor("halved", logits / 2)
                rankscope.tensor(name="piece", value=torch.tensor([2.0, 4, 9]), placement=padded)
            loss = torch.nn.functional.cross_entropy(logits.mT, tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

run = rankscope.load(path=folder / "trace")
assert run.path == folder / "trace"
assert run.info["steps"] == 2
metric = run.metric(name="loss", rank=0)
assert metric["step"].tolist() == [5, 6]
np.testing.assert_allclose(metric["value"], losses, rtol=1e-6)
records = run.records(type="tensor", rank=0, step=6, site="*penalty")
assert {"halved", "piece"} <= {record["tensor"]["name"] for record in records}

output = run.tensor(site="1", name="output", step=6, phase="forward", rank=None)
np.testing.assert_array_equal(output, logits.detach()[0])
assert run.tensor("*penalty", "piece", step=6).tolist() == [1, 2]
(one,) = run.tensors(site="1", name="output", step=6, phase="forward", rank=0)
assert (one.step, one.phase, one.site, one.name) == (6, "forward", "1", "output")
assert (one.reduction, one.call, one.recompute_pass, one.rank, one.microbatch) == ("", 0, 0, 0, 0)
assert (one.dtype, one.missing, one.replicas_differ) == ("fp32", None, False)
assert one.rows.tolist() == [[0, 0, 0], [0, 1, 0], [0, 2, 0]]
np.testing.assert_array_equal(np.asarray(one), one.values)
try:
    run.metric("absent")
except RuntimeError:
    print("all of it works")
