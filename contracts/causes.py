"""The cause of a failure: its error without what differs from one job to the next."""

import re

_CHARACTERS = 200
_PARTICULAR = re.compile(
    r"""(?P<kept>(?i:\b(?:status|code|errno|error|http))[ :=_'"]{1,3}\d+\b)
      | (?<!\w)(?P<quote>['"]).*?(?P=quote)(?!\w)
      | \b(?:0x)?[0-9a-fA-F-]*\d[0-9a-fA-F-]*\b
      | (?<![A-Z\d])\d+""",
    re.VERBOSE,
)


def cause_of(error: str, *own_values: object) -> str:
    """Give an error's first line, with "…" for quoted text, ids, numbers and the job's own values.

    A number that is named as a status or an error code stays.
    """
    line = error.partition("\n")[0]
    kind, colon, detail = line.partition(": ")
    if not colon or " " in kind:
        kind, colon, detail = "", "", line
    for value in own_values:
        if isinstance(value, str) and len(value) > 1 and value in detail:
            detail = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "…", detail)
    return (kind + colon + _PARTICULAR.sub(lambda match: match["kept"] or "…", detail))[:_CHARACTERS]
