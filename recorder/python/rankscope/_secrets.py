"""Keeps credentials out of messages, which may quote the job's arguments or environment."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_MARK = "***"
# Anything shorter could be part of an innocent word.
_LONG = 8
# Whole words, or the ends of words: `tokenizer` and `max_tokens` name no secret.
_SECRET_NAME = re.compile(
    r"(token|secrets?|pass|passwd|passwords?|passphrase|[_-]pwd|[_-]pat|credentials?|cookies?"
    r"|auth|authorization|(?:api|access|account|private|secret)[_-]?(?:keys?|tokens))(?![a-z])",
    re.IGNORECASE,
)
# Other keys may as well name a field of the data, as in `--input-key text`.
_KEY_NAME = re.compile(r"keys?(?![a-z])", re.IGNORECASE)
_FIELD = re.compile(r"[a-z_]{1,20}")
# Within a value, as in `--env=HF_TOKEN=x`, a connection string or JSON. Matches may overlap.
_INNER = re.compile(
    r"""(?<![\w.-])(?=([\w.-]{1,80})["']?\s?[=:]\s?(?:Bearer |Basic )?"""
    r"""(?:"([^"]*)"|'([^']*)'|([^\s;,&"'}]+)))"""
)
_SETTING = re.compile(r".{0,3}|\d{1,7}|true|false|none", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")
_SHAPES = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # Who logs in to a URL.
    r"|(?<=\bBearer )[^\s'\"]+"
    r"|\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|eyJ)[\w.-]{16,}"
)
# Signed URLs call their secrets by many names.
_URL_QUERY = re.compile(r"(\?)[\w%.-]+=[^\s'\"]+")


def _variables() -> Iterator[tuple[str, str]]:
    """Also those that the job has removed since its start."""
    yield from list(os.environ.items())
    with contextlib.suppress(OSError):
        for entry in os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0"):
            name, _, value = entry.partition("=")
            yield name, value


def _arguments() -> Iterator[tuple[str, str]]:
    """Names and values. A value may also be the argument after its flag."""
    words = [*sys.orig_argv, "", *map(str, getattr(sys, "argv", ())), ""]
    for word, following in itertools.pairwise(words):
        yield "", word
        name, equals, value = word.partition("=")
        if equals:
            yield name, value
        elif word.startswith("-") and not following.startswith("--"):
            yield word, following


def _is_secret(name: str, value: str) -> bool:
    return bool(
        _SECRET_NAME.search(name) or (_KEY_NAME.search(name) and not _FIELD.fullmatch(value))
    )


def _known() -> Iterator[str]:
    for outer, whole in {*_variables(), *_arguments()}:
        yield from _URL_PASSWORD.findall(whole)
        inner = [(name, "".join(forms)) for name, *forms in _INNER.findall(whole)]
        for name, value in [(outer, whole), *inner]:
            if _is_secret(name, value):
                yield from (value, repr(value)[1:-1])
                # One of a list may be quoted alone, and so may what follows `Basic`.
                yield from (part for part in re.split(r"[\s,;]", value) if len(part) >= _LONG)


def without_secrets(text: str) -> str:
    for secret in sorted(set(_known()), key=len, reverse=True):
        if len(secret) >= _LONG:
            text = text.replace(secret, _MARK)
        elif not _SETTING.fullmatch(secret):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _MARK, text)
    return _URL_QUERY.sub(rf"\1{_MARK}", _SHAPES.sub(_MARK, text))
