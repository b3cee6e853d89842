"""The manual: its snippets run, its links lead somewhere, and it names every command and setting."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import tokenbus
from tokenbus.cli import app
from tokenbus.contracts.project_file import parse

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```", re.M | re.S)
FILE = re.compile(r"# (\S+\.(?:py|toml))\n")
COMMAND = get_command(app)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    """Those that stand by themselves: a fence with a title marks a part."""
    return [(language, code) for language, title, code in FENCE.findall(page.read_text()) if not title]


@each_page
def test_each_snippet_parses(page):
    for language, code in blocks(page):
        if language == "toml":
            parse(code.encode(), page.name)
        elif language == "python":
            compile(code, page.name, "exec")
        elif language == "sh":
            for line in re.findall(r"\btokenbus (.*)", code.replace("\\\n", " ")):
                words = shlex.split(re.split(r" [>|&] ", line)[0], comments=True)
                name = next(word for word in words if word in COMMAND.commands)
                COMMAND.commands[name].make_context(name, words[words.index(name) + 1 :])


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[1:] if any(FILE.match(code) for _, code in blocks(page))],
    ids=lambda page: page.name,
)
def test_a_page_that_names_its_files_runs_from_top_to_bottom(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, f"{command[-1]}\n{done.stdout}{done.stderr}"

    for language, code in blocks(page):
        if name := FILE.match(code):
            (tmp_path / name[1]).write_text(code)
        elif language == "python":
            run(sys.executable, "-c", code)
        elif language == "sh":
            for line in code.splitlines():
                run("sh", "-c", line, status=int(line.endswith("# exits with 1")))


def test_the_readme_shows_the_demo_as_it_is():
    shown = {name[1]: code[name.end() :] for _, code in blocks(PAGES[0]) if (name := FILE.match(code))}
    assert shown == {
        name: (ROOT / "examples/big_file" / name).read_text() for name in ("tokenbus.toml", "steps.py")
    }


@each_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def missing(names, page, pattern=r"`[^`\n]*(?<![\w-]){}(?![\w-])"):
    text = (ROOT / "docs" / page).read_text()
    return [name for name in names if not re.search(pattern.format(re.escape(name)), text)]


def test_each_command_and_option_is_documented():
    assert missing(COMMAND.commands, "commands.md", r"\n## .*`{}\b") == []
    for name, command in {"": COMMAND, **COMMAND.commands}.items():
        options = {flag for option in command.params for flag in option.opts if flag[0] == "-"}
        assert missing(options, "mongo-import.md" if name == "import" else "commands.md") == []


def test_each_setting_is_documented():
    for model in (tokenbus.Config, tokenbus.Kafka, tokenbus.Profile, tokenbus.Route):
        assert missing(model.model_fields, "project-file.md", r"`\[*{}[`\].]") == []
    assert missing(tokenbus.MongoImport.model_fields, "mongo-import.md") == []


def test_each_public_name_is_documented():
    members = {name for kind in (tokenbus.Job, tokenbus.Project, tokenbus.Observer) for name in dir(kind)}
    engines = {"step", "stores", "call", "acall"}
    public = [name for name in (*tokenbus.__all__, *members - engines) if name[0] != "_"]
    assert missing(public, "python.md") == []
