"""Training, diff and explain on datasets that Megatron's own tools wrote."""

import json
import struct

import numpy as np
import pytest

from bench.accuracy.harness import rankscope, report, train


@pytest.fixture
def openwebtext(public_dataset):
    prefix = public_dataset("meg-gpt2-openwebtext_text_document")
    return ["--data-path", prefix, "--vocab-size", 5000]


def test_the_loss_falls(openwebtext, tmp_path):
    metrics = tmp_path / "metrics.jsonl"
    result = rankscope("train", *openwebtext, "--steps", 60, "--lr", 3e-3, "--metrics", metrics)
    assert result.returncode == 0, result.stderr
    losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    assert len(losses) == 60
    assert losses[0] == pytest.approx(8.5, abs=0.1)
    assert losses[-1] < 7.5


def test_tp2_cp2_is_equivalent_and_a_planted_scale_is_named(openwebtext, tmp_path):
    layout = ["--steps", 3, "--tp", 2, "--cp", 2]
    train(tmp_path / "one", *openwebtext, "--steps", 3)
    train(tmp_path / "four", *openwebtext, *layout)
    fault = "scale@layers.2.attn.rope,rank=1,value=1.01"
    train(tmp_path / "bug", *openwebtext, *layout, "--inject", fault)

    healthy = report("diff", tmp_path / "one", tmp_path / "four")
    assert (healthy["verdict"], healthy["unmatched"]) == ("ok", 0)
    assert healthy["compared"] > 500
    cause = report("diff", tmp_path / "one", tmp_path / "bug")["findings"][0]
    assert (cause["site"], cause["ranks"], cause["step"]) == ("layers.2.attn.rope", [1], 0)
    assert cause["evidence"]["factor"] == pytest.approx(1.01, abs=1e-5)


@pytest.mark.parametrize("layout", ["--tp=1", "--tp=2", "--cp=2"])
def test_the_wrong_tokenizer_is_named(public_dataset, tmp_path, layout):
    prefix = public_dataset("ag_news_prompt_inputs_document")
    ids = np.fromfile(prefix.with_suffix(".bin"), dtype="<i4")
    (first_length,) = struct.unpack_from("<i", prefix.with_suffix(".idx").read_bytes(), 34)
    position = int(np.argmax(ids >= 5000))
    assert position < first_length

    assert train(tmp_path, "--data-path", prefix, "--vocab-size", 5000, layout).returncode == 1
    cause = report("explain", tmp_path)["findings"][0]
    assert (cause["kind"], cause["site"], cause["step"]) == ("index-out-of-range", "embedding", 0)
    expected = {"id": ids[position], "sample": 0, "position": position, "vocab_size": 5000}
    assert {key: cause["evidence"][key] for key in expected} == expected
    assert str(ids[position]) in rankscope("explain", tmp_path).stdout
