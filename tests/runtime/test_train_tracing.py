"""What the trainer does to make tracing cheap changes neither the evidence nor the training."""

from bench.accuracy.harness import records
from tests.runtime.training import SMALL, train


def test_fingerprints_do_not_depend_on_the_threads_that_share_them(tmp_path):
    # The embedding and the output layer are large enough to be cut.
    flags = f"{SMALL} --vocab-size 20000 --steps 1 --global-batch-size 1 --trace trace"

    def tensors(threads):
        train(tmp_path / threads, flags, "--threads", threads)
        return [record["tensor"] for record in records(tmp_path / threads / "trace", "tensor")]

    alone = tensors("1")
    assert max(tensor["fingerprint"]["count"] for tensor in alone) == 20000 * 32
    assert tensors("3") == alone


def test_an_update_that_nothing_reads_is_no_tensor_even_beside_a_fault(tmp_path):
    def kernels(name, flags):
        train(tmp_path / name, SMALL, "--steps 1 --trace trace", flags)
        return [each["launch"]["kernel"] for each in records(tmp_path / name / "trace", "launch")]

    healthy = kernels("healthy", "--level events")
    assert "adamw_step" in healthy
    assert "apply_update" not in healthy
    assert kernels("delayed", "--level events --inject delay@optimizer,value=1") == healthy


def test_a_fault_in_the_update_acts_alike_at_every_level(tmp_path):
    flags = f"{SMALL} --steps 2"
    fault = "--inject scale@optimizer,step=0,value=2"
    untraced = train(tmp_path / "untraced", flags, fault)
    assert untraced != train(tmp_path / "healthy", flags)
    for level in ("events", "fingerprint"):
        assert train(tmp_path / level, flags, fault, "--trace trace --level", level) == untraced
