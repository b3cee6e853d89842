"""Runners: forked by the command or started afresh, and sure or unsure of their claim."""

import subprocess
import sys

import pytest

from tests.engine.test_groups import append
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
    assert embedded.notes() == [["", [], True, 3]]  # its channel, and the pair of its event loop


@pytest.mark.parametrize("concurrency", [1, 5])
@pytest.mark.parametrize("operation", ["claim", "record", "apply"])
def test_each_job_runs_once_when_the_ledgers_answer_is_lost(embedded, operation, concurrency):
    handlers = f"""
        import itertools

        from tokenbus import OutageError
        from tokenbus.backends.ledger import Ledger

        usual, calls = Ledger.__dict__["{operation}"], itertools.count()

        def losing_every_third(ledger, *arguments, **options):
            answer = usual.__get__(ledger)(*arguments, **options)
            if next(calls) % 3 == 0:
                note("lost")
                raise OutageError("the ledger", "the connection was reset")
            return answer

        Ledger.{operation} = losing_every_third

        def job(job):
            time.sleep(0.02)
            note("job", job.key, int(job.read()), job.attempt)
            assert int(job.read()) % 7 or job.attempt > 1
    """
    settings = f"concurrency = {concurrency}\nretries = 1\nretry_delay = 0"
    project = embedded.open(f'[profiles.job]\nhandler = "steps:job"\n{settings}', handlers)
    append(project, "job", [(b"%d" % (n % 4), b"%d" % n, []) for n in range(40)])
    embedded.command("work", "--drain", "--processes", 1, timeout=60)
    expected = [[str(n % 4), n, attempt] for n in range(40) for attempt in ([1] if n % 7 else [1, 2])]
    assert embedded.notes("lost")
    assert sorted(embedded.notes("job"), key=lambda note: note[0]) == sorted(expected)
