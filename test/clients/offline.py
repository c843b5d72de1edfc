"""Runs a script in a network namespace that has only loopback."""

import os
import sys

import hosts

hosts.enter()
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
