"""The command forks its first runners, and all others start afresh. A handler cannot tell."""

import subprocess
import sys

import pytest

from tests.site import TOKENBUS

LOOKING = """
    import logging, sys, threading, psutil

    def look(job):
        logging.basicConfig(level=logging.INFO, format="logged %(message)s")
        logging.info("this")
        print("printed", end="")
        os.write(1, b" at once")
        links = [os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.exists()]
        sockets = sum(link.startswith("socket:") for link in links)
        note(sys.stdin.read(), sys.argv[1:], os.getsid(0) == os.getpid(), sockets)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "command",
    [
        f"{TOKENBUS} run look --processes 3",
        f"{TOKENBUS} run look --processes 3 <&-",
        f"""{sys.executable} -c 'import tokenbus; tokenbus.Project().run("look")'""",
    ],
    ids=["command", "no standard input", "API"],
)
def test_a_handler_has_a_process_of_its_own(embedded, command):
    embedded.write('[profiles.look]\nhandler = "steps:look"', LOOKING)
    options = {"input": "for the command", "capture_output": True, "text": True}
    done = subprocess.run(command, shell=True, cwd=embedded.folder, check=True, **options)
    assert done.stdout.endswith("printed at once") and "logged this" in done.stderr
    assert embedded.notes() == [["", [], True, 1]]
