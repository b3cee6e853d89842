"""Ends the processes and removes the folders that a killed test run leaves behind.

The janitor is a process of its own that reads a list from a pipe. The pipe closes when its owner
ends, however that happens, and the janitor then clears whatever is still on the list.
"""

import functools
import json
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil


def watch(item):
    """Put a process id or a folder on the list."""
    print(json.dumps([True, item]), file=_janitor().stdin, flush=True)


def forget(item):
    print(json.dumps([False, item]), file=_janitor().stdin, flush=True)


def kill_tree(process):
    """SIGKILL a process and its descendants, and return them all."""
    tree = [process]
    with suppress(psutil.NoSuchProcess):
        process.suspend()  # so that it starts no child between the listing and the kill
        tree += process.children(recursive=True)
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    return tree


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@functools.cache
def _janitor():
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )


def main():
    processes, folders = {}, set()
    for wanted, item in map(json.loads, sys.stdin):
        if not wanted:
            processes.pop(item, None)
            folders.discard(item)
        elif isinstance(item, str):
            folders.add(item)
        else:
            with suppress(psutil.NoSuchProcess):
                processes[item] = psutil.Process(item)  # which notices if the id is used again
    psutil.wait_procs([member for top in processes.values() for member in kill_tree(top)], timeout=1)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
