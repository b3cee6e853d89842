"""The fault harness: real workers on real servers, killed and frozen while they work.

project/     a Tokenbus project whose handlers write a history, and its producer
workload.py  the jobs that each run must lead to
site.py      one copy of that project on one bus and ledger, with its processes
faults.py    what is done to them
history.py   reads what the handlers wrote
checks.py    the promises, as functions of that history
storm.py     puts these together; `python -m tests.faults` is the long run
"""
