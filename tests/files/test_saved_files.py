"""Files as people save them, from the installed command to the handler."""

import gzip
import io

import pytest

from tokenbus import UsageError
from tokenbus.testing import Sandbox

SETTINGS = """
# Für das Café
profiles.split = { handler = "steps:split", routes = [{ target = "rows", parameters = "parts" }] }
profiles.rows.handler = "steps:rows"
profiles.token.handler = "steps:token"
profiles.line = { handler = "steps:line", subscribe = ["orders"] }
"""
HANDLERS = """
from tokenbus import tokens

def split(job):
    job.vars["parts"] = tokens.csv_chunks(size=1)

def rows(job):
    assert job.filename == "März 2027.csv"
    note("rows", list(job.rows()))

def token(job):
    print(job.token)
    note("token", job.token)

def line(job):
    note("line", job.read().decode())
"""


def test_files_from_windows_in_an_ascii_locale(embedded, monkeypatch):
    def save(name, text):
        (embedded.folder / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return name

    embedded.write(SETTINGS, HANDLERS)
    command = ["-c", save("mon projet é.toml", SETTINGS)]
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    table = save("März 2027.csv", 'sep=;\nid;name\n1;"Müller;\nSöhne"\n\n2;27" Café')
    embedded.command(*command, "publish", "split", table)
    embedded.command(*command, "publish", "token", "--tokens", save("a b.txt", "Zürich \n\n east; west"))
    embedded.command(*command, "publish", "orders", save("é.jsonl", '{"a": "é"}\n \n{}'), "--lines")
    embedded.command(*command, "work", "--drain", "--processes", 1)
    assert embedded.notes("rows") == [
        [{"id": "1", "name": "Müller;\r\nSöhne"}],
        [{"id": "2", "name": '27" Café'}],
    ]
    assert embedded.notes("token") == ["Zürich", "east; west"]
    assert embedded.notes("line") == ['{"a": "é"}', "{}"]


@pytest.fixture
def project(embedded):
    embedded.write(SETTINGS, HANDLERS)
    with Sandbox(embedded.folder) as sandbox:
        yield sandbox


def test_lines_and_tokens_may_be_packed(project, embedded):
    file = io.BytesIO(gzip.compress(b"a\nb\n"))
    project.publish("orders", file, lines=True)
    file.seek(0)  # still open, since it is the caller's
    project.publish("token", tokens=file)
    project.work(drain=True)
    assert embedded.notes("line") == embedded.notes("token") == ["a", "b"]


@pytest.mark.parametrize(
    ("topic", "advice"), [("line", 'encoding = "cp1252"'), ("orders", "save the file as UTF-8")]
)
def test_the_advice_on_an_encoding_can_be_followed(project, topic, advice):
    with pytest.raises(UsageError, match=f"byte 0xFC at line 2, column 2 .*{advice}$"):
        project.publish(topic, "Bern\nZürich".encode("cp1252"), lines=True)
    assert project.status().runs == []
