"""The `tokenbus` command, with the changes that the plan asks for."""

import tampering

from tokenbus.cli import main

tampering.apply()
main()
