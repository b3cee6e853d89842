"""The watchdog looks at sockets that their drivers may have closed."""

import fcntl
import os
import socket
import subprocess
import sys

from tokenbus.backends.sql.sockets import DriverSocket

TRY_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def test_a_file_that_took_a_sockets_descriptor_keeps_its_lock(tmp_path):
    """SQLite relies on such locks. Without them, another process truncates its shared memory."""
    path = tmp_path / "locked"
    with socket.socket() as closed, path.open("w") as file:
        watched = DriverSocket(closed.fileno())
        os.dup2(file.fileno(), closed.fileno())
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert watched.traffic() is None
        watched.shut_down()
        rival = subprocess.run([sys.executable, "-c", TRY_LOCK, path], capture_output=True, text=True)
        assert "BlockingIOError" in rival.stderr
