"""With TP above 1, Megatron's embedding returns zeros for an id that no rank holds."""

import pytest

from bench.accuracy.harness import report
from tests.pytorch.launch import run

pytestmark = pytest.mark.long


def with_an_id_of_another_tokenizer():
    from tests.pytorch.layouts import megatron_variants as variants

    def spoil(batches):
        batches[1][0, 5] = 50256
        return batches

    variants.after(variants.job, "micro_batches", spoil)
    variants.train("--tp 2")


def test_a_bad_id_is_found_although_the_job_succeeds(tmp_path):
    run(with_an_id_of_another_tokenizer, ranks=2, trace=tmp_path)
    finding = report("explain", tmp_path)["findings"][0]
    assert (finding["ranks"], finding["site"]) == ([0, 1], "embedding.word_embeddings")
    assert finding["message"] == (
        "Token id 50256 at sample 2, position 5 is outside the vocabulary of 128"
    )
