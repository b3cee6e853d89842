"""Hiding passwords in text."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus, unquote


def _spellings(text: str) -> set[str]:
    return {text, quote(text, safe=""), quote_plus(text), repr(text)[1:-1], json.dumps(text)[1:-1]}


class Redactor:
    """Replaces each secret with `***`, also where it is escaped as in a URL, in JSON or by `repr`."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {
            form for secret in secrets if secret for form in _spellings(secret) | _spellings(unquote(secret))
        }
        self._forms = sorted(forms, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for form in self._forms:
            # A very short password is hidden only as a word, or it would eat into every other word.
            text = re.sub(
                re.escape(form) if len(form) > 3 else rf"(?<!\w){re.escape(form)}(?!\w)", "***", text
            )
        return text

    def split(self, text: str) -> tuple[str, str]:
        """Redact a text that may go on. Gives that, and apart from it an end that could begin a secret."""
        end = len(text)
        while (earlier := self._start_of_secret_across(text, end)) < end:
            end = earlier
        return self(text[:end]), text[end:]

    def _start_of_secret_across(self, text: str, cut: int) -> int:
        """Find the first place where a secret may begin that a cut would divide. Else give the cut."""
        starts = [
            start
            for form in self._forms
            for start in range(max(0, cut - len(form) + 1), cut)
            if form.startswith(text[start : start + len(form)])
        ]
        return min(starts, default=cut)
