"""The image's `sitecustomize`, which Python runs before anything else.

With `--env HOOK=NAME:WORD`, the function of that name runs in each process whose command line has the word.
"""

import atexit
import json
import os
import shutil
import sys
import time


def describe():
    """Ends the log with what the process saw."""

    @atexit.register
    def _():
        seen = {"user": os.getuid(), "token": os.environ["HF_TOKEN"], "shm": shutil.disk_usage("/dev/shm").total}
        seen["cores"] = sys.modules["cdnet.parallel"].usable_cores()
        seen["threads"] = sys.modules["torch"].get_num_threads()
        print(json.dumps(seen))


def fill_memory():
    return b"x" * (2 << 30)  # twice what the namespace allows


def fill_scratch():
    os.posix_fallocate(os.open("/tmp/full", os.O_CREAT | os.O_WRONLY), 0, 1_100_000_000)
    start_slowly()


def start_slowly():
    print("Python is starting.")
    time.sleep(600)


hook, _, word = os.environ.get("HOOK", "").partition(":")
if hook and word in sys.orig_argv:
    globals()[hook]()
