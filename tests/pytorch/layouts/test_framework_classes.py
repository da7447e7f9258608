"""The operation classes that real models record."""

import pytest

from tests.pytorch.reading import classes_by_site


def assert_classes(trace, prefix, expected):
    found = classes_by_site(trace)
    assert {site: found[prefix + site] for site in expected} == {
        site: {kind} for site, kind in expected.items()
    }
    assert "UNSTATED" not in set().union(*found.values())


GPT2 = {"attn": "ATTENTION", "attn.c_attn": "KEY_PROJECTION", "attn.resid_dropout": "DROPOUT"}
GPT2 |= {"mlp.act": "SMOOTH_RELU", "mlp.c_fc": "OTHER", "ln_1": "OTHER"}
OPT = {"self_attn": "ATTENTION", "self_attn.k_proj": "KEY_PROJECTION", "activation_fn": "RELU"}
MIXTRAL = {"self_attn": "ATTENTION", "mlp.gate": "SOFTMAX", "post_attention_layernorm": "OTHER"}


@pytest.mark.parametrize(
    ("kind", "dtype", "prefix", "expected"),
    [
        ("gpt2", "bfloat16", "transformer.h.0.", GPT2),
        ("opt", "float32", "model.decoder.layers.0.", OPT),
        ("mixtral", "bfloat16", "model.layers.0.", MIXTRAL),
    ],
)
def test_hugging_face(recorded, kind, dtype, prefix, expected):
    assert_classes(recorded("hugging_face", kind=kind, dtype=dtype), prefix, expected)


def test_megatron(recorded):
    trace = recorded("megatron_variants", 1, flags="--experts 4", change=None, fault=None)
    expected = {"self_attention": "ATTENTION", "self_attention.core_attention": "ATTENTION"}
    expected |= {"self_attention.core_attention.scale_mask_softmax": "SOFTMAX"}
    expected |= {"mlp.router": "SOFTMAX", "input_layernorm": "OTHER"}
    assert_classes(trace, "decoder.layers.0.", expected)
