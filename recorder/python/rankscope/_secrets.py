"""Keeps credentials out of messages, which may quote the job's arguments or environment."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterator

_MARK = "***"
# Whole words, or the ends of words: `tokenizer` and `max_tokens` name no secret.
_SECRET_NAME = re.compile(
    r"(token|key|secret|pass|passwd|password|passphrase|[_-]pwd|credentials?|auth|cookie)(?![a-z])",
    re.IGNORECASE,
)
_SETTING = re.compile(r".{0,3}|\d{1,7}|true|false|none", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")
_SHAPES = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # Who logs in to a URL.
    r"|(?<=\bBearer )[^\s'\"]+"
    r"|\b(?:hf_|sk-|gh[pousr]_|glpat-|xox[abp]-|AKIA|eyJ)[\w.-]{16,}"
)
# Signed URLs call their secrets by many names.
_URL_QUERY = re.compile(r"(\?)[\w%.-]+=[^\s'\"]+")


def _given() -> Iterator[tuple[str, str]]:
    """Names and values. A value may also be the argument after its flag."""
    yield from list(os.environ.items())
    words = list(map(str, getattr(sys, "argv", ())))
    for word, following in itertools.pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        if equals:
            yield name, value
        elif word.startswith("-") and not following.startswith("--"):
            yield word, following
        else:
            yield "", word


def without_secrets(text: str) -> str:
    known = set()
    for name, value in _given():
        known.update(_URL_PASSWORD.findall(value))
        if _SECRET_NAME.search(name):
            known.update((value, repr(value)[1:-1]))
    for secret in sorted(known, key=len, reverse=True):
        if not _SETTING.fullmatch(secret):
            text = text.replace(secret, _MARK)
    return _URL_QUERY.sub(rf"\1{_MARK}", _SHAPES.sub(_MARK, text))
