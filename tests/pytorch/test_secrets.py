"""No credential of the environment or the command line reaches a trace."""

import sys

import pytest
from rankscope._abi import without_secrets

from bench.accuracy.harness import rankscope
from tests.pytorch.reading import first_finding
from tests.pytorch.test_record_command import record, script


def test_nothing_secret_is_recorded_even_if_an_exception_quotes_it(tmp_path):
    job = script(
        tmp_path,
        """
        import os, sys
        from tests.pytorch import tiny

        tiny.plain()
        quoted = {name: value for name, value in os.environ.items() if "hush" in value}
        del os.environ["HF_TOKEN"]
        raise RuntimeError(f"cannot log in: {sys.argv[1:]} {quoted}")
        """,
    )
    arguments = ["--hf-token=hush-1", "--api_key", "hush-2", "db.password=hush'\\-3"]
    arguments += ["--data", "s3://me:hush-4@store.invalid/text?Signature=hush-5", "--seed", "1234"]
    variables = {"HF_TOKEN": "hush-6", "NCCL_AUTH_TOKEN": "hush-7", "TORCH_NCCL_KEY": "hush-8"}
    variables |= {"NCCL_STORE": "redis://me:hush-9@store.invalid", "NCCL_DEBUG": "VERSION"}
    result = record(tmp_path / "trace", sys.executable, job, *arguments, **variables)
    assert result.returncode == 1
    assert result.stderr.count("hush") == 9
    everything = rankscope("dump", tmp_path / "trace").stdout
    assert "NCCL_DEBUG" in everything
    assert "hush" not in everything
    finding = str(first_finding(tmp_path / "trace"))
    assert "cannot log in" in finding
    assert "1234" in finding


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("401 for https://me:p@ss@hub.invalid/a", "401 for https://***@hub.invalid/a"),
        ("GET /a?X-Sig=abc&b=1 failed", "GET /a?*** failed"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
        ("bad hf_" + "a" * 30, "bad ***"),
        ("gpt2-large has 4096 tokens: false", None),
        ("KeyError: 'layers.0.attn.key' at 2@3, or is it?", None),
    ],
)
def test_only_credentials_leave_a_message(text, expected, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["x.py", "--tokenizer", "gpt2-large", "--pad-token=4096"])
    monkeypatch.setenv("USE_AUTH", "false")
    assert without_secrets(text) == (expected or text)


@pytest.mark.parametrize(
    "argument",
    [
        "--api-keys=other-one,hush-hush",
        "--env=HF_TOKEN=hush-hush",
        "--set=db.password=hush-hush",
        '--config={"lr": 1, "api_key": "hush-hush"}',
        "--store=AccountName=me;AccountKey=hush-hush;Port=1",
        "APP_SECRETS=hush-hush",
        "AUTHORIZATION=Basic hush-hush",
        "GITHUB_PAT=hush-hush",
    ],
)
def test_a_secret_is_found_inside_an_argument(argument, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["x.py", argument])
    assert without_secrets("refused: hush-hush") == "refused: ***"


def test_names_of_fields_and_parts_of_words_stay(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["x.py", "--input-key", "text", "--password", "rang"])
    said = "KeyError: 'text' in context parallel; out of range"
    assert without_secrets(f"{said} for rang") == f"{said} for ***"
