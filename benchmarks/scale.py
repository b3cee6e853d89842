"""Whether cost and memory stay flat as token lists, payloads and history grow."""

import os
import shutil
from functools import partial

import tokenbus
from benchmarks.harness import expect, row
from benchmarks.wide import fan_out, whole_run
from benchmarks.workloads import Project

scale = partial(row, group="scale")


def token_row(bus):
    # At most 1.3 times the cost of a token is at least 0.77 times the rate.
    title, goals = f"Ten times the tokens, {bus} bus, whole `run`", {"Tokenbus, all tokens": 0.77}

    @scale(f"tokens-{bus.lower()}", title, size=1_000_000, unit="jobs", goals=goals)
    def contenders(bench, size):
        def run(count):
            sample = whole_run(Project(bench, fan_out(), bus=bus), count)
            sample.count = count
            return sample

        yield {"Tokenbus, all tokens": partial(run, size), "a tenth of them": partial(run, size // 10)}


token_row("embedded")
token_row("Kafka")


def on_disk(project):
    return sum(file.stat().st_size for file in (project.folder / ".tokenbus").rglob("*"))


@scale("big-payload", "One payload to 1,000 tokens, whole `run`", size=2_000, unit="MB")
def big_payload(bench, size):
    file, block = bench.folder() / "input", os.urandom(1_000_000)
    with open(file, "wb") as output:
        output.writelines(block for _ in range(size))
    stores = 20_000_000  # room for the ledger and the bus

    def run():
        project = Project(bench, fan_out("peek", settings="backup_days = 0"))
        sample = whole_run(project, 1_000, file)
        held = int((project.folder / "size").read_text())
        expect(f"the payload is on disk once ({held:,} bytes)", 0 <= held - size * 1_000_000 < stores, True)
        expect("the payload is gone afterwards", on_disk(project) < stores, True)
        expect("the input's size", file.stat().st_size, size * 1_000_000)
        return sample

    yield {"Tokenbus": run}


@scale("history", "With many finished jobs in the ledger", size=10_000_000, unit="commands")
def history(bench, size):
    profile, runs = '[profiles.job]\nhandler = "handlers:nothing"\nbatch = 500', 1000
    full = Project(bench, profile)
    with tokenbus.Project(full.folder) as project:
        for _ in range(runs):
            project.publish("job", tokens=range(size // runs))
        full.command("work", "--drain")
        expect("the lag afterwards", project.status().groups[0].lag, 0)

    def status():
        sample = full.command("status")
        expect("runs listed as done", sample.output.count(" done "), 10)
        sample.count = 1
        return sample

    def prune():
        copy = Project(bench, profile, history_days=0)
        shutil.copytree(full.folder / ".tokenbus", copy.folder / ".tokenbus")
        sample = copy.library("prune", "job", 0)
        expect("what is left", copy.command("tail", "job").output, "")
        expect("no run is left", "No runs" in copy.command("status").output, True)
        sample.count = 1
        return sample

    yield {"Tokenbus, status": status, "Tokenbus, pruning them all": prune}
