"""TransformerEngine's choice of an attention back end, replayed from its logged configuration."""

import pytest

from tests.viewer.logs import shapes


def reasons(finding, backend):
    return [reason for reason in finding["evidence"]["reasons"] if reason.startswith(backend)]


def test_every_reason_is_given_with_those_that_cudnn_does_not_log(cause):
    found = cause(shapes.no_backend())
    assert (found["kind"], found["confidence"]) == ("no-backend", "proven")
    assert found["ranks"] == [0, 1, 2, 3]
    head_size, packing = reasons(found, "Fused")
    assert "head size 256 needs cuDNN 9.5" in head_size
    assert "grouped queries (16 heads, 2 groups) needs cuDNN 9.6" in packing
    assert "packed" in reasons(found, "Unfused")[0]
    assert found["advice"].startswith("Install flash-attn 2.1.1 to 2.8.1")
    assert "upgrade cuDNN to 9.6 or later" in found["advice"]
    assert "9.5" not in found["advice"]


def test_tracebacks_of_all_ranks_fold_into_one_finding(explain):
    assert len(explain(shapes.no_backend(ranks=16))["findings"]) == 1


@pytest.mark.parametrize("entry", ["flash_attn          2.8.1", "flash-attn==2.8.1"])
def test_a_package_list_that_contradicts_the_process_is_noticed(cause, entry):
    found = cause(f"einops 0.8.0\n{entry}\nnvidia-cudnn-cu12   9.1.0.70\n" + shapes.no_backend())
    assert [name[-5:] for name in found["evidence"]["contradicted_packages"]] == ["2.8.1"]
    assert "another environment" in found["text"]


@pytest.mark.parametrize("version", ["2.8.3", "2.8.1.post1", "2.8.1+cu12", "2.0.9"])
def test_a_listed_version_out_of_range_is_no_contradiction(cause, version):
    found = cause(f"flash_attn {version}\n" + shapes.no_backend())
    assert "contradicted_packages" not in found["evidence"]
    assert f"flash-attn {version} counts as not installed" in found["text"]


def test_the_warning_at_import_gives_the_version(explain):
    warning = "Supported flash-attn versions are >= 2.1.1, <= 2.8.1. Found flash-attn 2.8.3.\n"
    (found,) = explain(warning + shapes.no_backend())["findings"]
    assert "2.8.3 is outside 2.1.1 to 2.8.1" in reasons(found, "FlashAttention 2")[0]


@pytest.mark.parametrize(
    ("changes", "backend", "words"),
    [
        ({"compute_capability": "sm80"}, "Fused", "needs sm90"),
        ({"compute_capability": "sm86", "flash_attn_version": "2.7.4"}, "FlashAttention 2", "sm86"),
        ({"head_dim_qk": 192, "head_dim_v": 128}, "FlashAttention 2", "cannot mix"),
        ({"qkv_dtype": "torch.float32"}, "Fused", "not fp32"),
        ({"cudnn_version": "9.10.1"}, "Fused", "cuDNN 9.10.2"),
        ({"pad_between_seqs": True}, "FlashAttention 2", "padding between"),
        ({"context_parallel": True}, "Unfused", "context parallelism"),
        ({"window_size": (127, 0), "attention_dropout": 0.1}, "Fused", "dropout"),
        ({"compute_capability": "sm100"}, "FlashAttention 2", "2.7.3 to 2.8.1"),
        ({"transformer_engine_version": "2.10.0"}, "FlashAttention 2", "2.1.1 to 2.8.3"),
    ],
)
def test_refusals(cause, changes, backend, words):
    assert words in " ".join(reasons(cause(shapes.no_backend(**changes)), backend))


def test_a_switch_is_the_smallest_fix(cause):
    switch = "DEBUG:DotProductAttention:Disabling FusedAttention due to NVTE_FUSED_ATTN=0\n"
    log = shapes.attention_config(cudnn_version="9.8.0") + switch
    assert cause(log + shapes.NO_BACKEND)["advice"].startswith("Allow it (--attention-backend auto")


def test_the_last_configuration_before_the_failure_is_judged(cause):
    vision = shapes.attention_config(head_dim_qk=64, head_dim_v=64, num_gqa_groups=16)
    assert "head size 256" in cause(vision + shapes.no_backend())["text"]


@pytest.mark.parametrize(
    "changes", [{"transformer_engine_version": "3.1.0"}, {"cudnn_version": "9.8.0"}]
)
def test_confidence_drops_beyond_the_rules(cause, changes):
    found = cause(shapes.no_backend(**changes))
    assert found["confidence"] == "likely"
    assert "checked against TransformerEngine 2.0" in found["text"]


def test_without_a_configuration_the_advice_is_to_log_it(cause):
    assert "NVTE_DEBUG_LEVEL=2" in cause(shapes.traceback(0, shapes.NO_BACKEND))["advice"]


@pytest.mark.parametrize(("backend", "kinds"), [("Fused", []), ("Unfused", ["backend-fallback"])])
def test_refusals_in_a_healthy_run_are_no_error(explain, backend, kinds):
    log = shapes.attention_config(qkv_layout="sbhd_sbhd_sbhd")
    log += f"Disabling FlashAttention 3 for dropout\nSelected backend = {backend}Attention\n"
    report = explain(log + shapes.steps(1, 5, total=5))
    assert (report["verdict"], [found["kind"] for found in report["findings"]]) == ("ok", kinds)
