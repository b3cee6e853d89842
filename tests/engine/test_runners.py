"""Runners: forked by the command or started afresh, and sure or unsure of their claim."""

import subprocess
import sys

import pytest

from tests.site import TOKENBUS

LOOKING = """
    import logging, multiprocessing, sys

    def look(job):
        logging.basicConfig(level=logging.INFO, format="logged %(message)s")
        child = multiprocessing.get_context("fork").Process(target=logging.info, args=["this"])
        child.start()
        child.join()
        print("printed", end="")
        os.write(1, b" at once")
        links = [os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.exists()]
        sockets = sum(link.startswith("socket:") for link in links)
        assert sys.stdout is sys.__stdout__ and not any(link.endswith("inherited") for link in links)
        note(sys.stdin.read(), sys.argv[1:], os.getsid(0) == os.getpid(), sockets)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "command",
    [
        f"env --ignore-signal=CHLD {TOKENBUS} run look --processes 3 9>inherited",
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


def test_a_claim_whose_answer_was_lost_is_taken_back(embedded):
    handlers = """
        from tokenbus import OutageError
        from tokenbus.consumers.runner import Runner

        def losing_one(self, usual=Runner._claim):
            if (claim := usual(self)) and not Path("lost").exists():
                Path("lost").touch()
                raise OutageError("the ledger", "the connection was reset")
            return claim

        Runner._claim = losing_one
    """
    embedded.write('[profiles.job]\nhandler = "steps:nothing"', handlers)
    embedded.command("run", "job", timeout=30)
    assert (embedded.folder / "lost").exists()
