"""Storing, unpacking, re-encoding and chunking a big file, each beside the system's own tool."""

import gzip
import random
from functools import partial

from benchmarks.harness import expect, row
from benchmarks.measure import measure
from benchmarks.workloads import Project

HEADER = "id,customer,total,note\r\n"
megabytes = partial(row, group="wide", size=1_000, unit="MB")


class Orders:
    """A CSV file of about `size` MB: one block of rows, over and over."""

    def __init__(self, bench, size, encoding="utf-8", pack=bytes):
        dice = random.Random(1)
        names, notes = ["Müller", "Ng", "Dupré", "O'Neil"], ["", "paid in €", '"gift, wrapped"', "urgent"]
        self.block = "".join(
            f"{dice.getrandbits(40)},{dice.choice(names)},{dice.random() * 900:.2f},{dice.choice(notes)}\r\n"
            for _ in range(28_000)
        )
        self.repeats = max(1, round(size * 1e6 / len(self.block)))
        self.file = bench.folder() / "orders"
        packed = pack(self.block.encode(encoding))
        with open(self.file, "wb") as file:
            file.write(pack(HEADER.encode()))
            file.writelines(packed for _ in range(self.repeats))
        self.utf8_size = len(HEADER) + len(self.block.encode()) * self.repeats

    def tokenbus(self, bench, profiles):
        project = Project(bench, profiles)
        sample = project.command("run", "first", self.file)
        expect("bytes that reached the handler", int((project.folder / "size").read_text()), self.utf8_size)
        return sample

    def tool(self, bench, script):
        output = bench.folder() / "output"
        sample = measure("sh", "-c", script, "sh", self.file, output)
        expect("bytes written", output.stat().st_size, self.utf8_size)
        return sample


def passed_on(encoding):
    return f"""
        [profiles.first]
        handler = "handlers:nothing"
        encoding = "{encoding}"
        routes = [{{ target = "second", content = "unpacked" }}]
        [profiles.second]
        handler = "handlers:size"
    """


@megabytes("store", "Store a payload, whole `run`")
def store(bench, size):
    orders = Orders(bench, size)
    yield {
        "Tokenbus": partial(orders.tokenbus, bench, '[profiles.first]\nhandler = "handlers:size"'),
        "cp and sync": partial(orders.tool, bench, 'cp "$1" "$2" && sync "$2"'),
    }


@megabytes("unpack", "Store and unpack gzip, whole `run`")
def unpack(bench, size):
    orders = Orders(bench, size, pack=gzip.compress)
    yield {
        "Tokenbus": partial(orders.tokenbus, bench, passed_on("utf-8")),
        "gzip -d and sync": partial(orders.tool, bench, 'gzip -d <"$1" >"$2" && sync "$2"'),
    }


@megabytes("recode", "Store and re-encode cp1252 as UTF-8, whole `run`")
def recode(bench, size):
    orders = Orders(bench, size, "cp1252")
    yield {
        "Tokenbus": partial(orders.tokenbus, bench, passed_on("cp1252")),
        "iconv and sync": partial(orders.tool, bench, 'iconv -f cp1252 -t utf-8 <"$1" >"$2" && sync "$2"'),
    }


@megabytes("chunk", "Store a CSV file, cut it and read each chunk, whole `run`")
def chunk(bench, size):
    orders = Orders(bench, size)
    profiles = """
        [profiles.first]
        handler = "handlers:cut"
        routes = [{ target = "second", parameters = "chunks" }]
        [profiles.second]
        handler = "handlers:count_lines"
    """

    def tokenbus():
        project = Project(bench, profiles)
        sample = project.command("run", "first", orders.file)
        lines = sum(map(int, (project.folder / "lines").read_text().split()))
        expect("rows", lines, orders.block.count("\n") * orders.repeats)
        return sample

    yield {"Tokenbus": tokenbus, "cp and sync": partial(orders.tool, bench, 'cp "$1" "$2" && sync "$2"')}
