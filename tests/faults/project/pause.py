"""Pauses a profile for a while."""

import sys
import time

from outages import persist

import tokenbus

profile, seconds = sys.argv[1], float(sys.argv[2])
with tokenbus.Project("tokenbus.toml") as project:
    persist(project.pause, profile)
    time.sleep(seconds)
    persist(project.resume, profile)
