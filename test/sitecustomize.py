"""Python loads this in each process that the tests start. Most of those do little but import and exit,
and the garbage collector's passes over torch and vLLM take a quarter of that time.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
