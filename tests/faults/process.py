"""A command in a process of its own, into which a fault can be injected."""

import json
import signal
from dataclasses import dataclass

from tests import forked


@dataclass
class Ended:
    status: int
    stdout: str
    stderr: str

    @property
    def killed(self):
        return self.status == -signal.SIGKILL

    @property
    def result(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout) | {"stderr": self.stderr}

    @property
    def refusal(self):
        assert self.status == 1 and "Traceback" not in self.stderr, self.stderr
        return self.stderr.rpartition("cdnet: ")[2]


def cdnet(*arguments, tmpdir, fault=None):
    """`fault` is called first, in the new process."""
    done = forked.run(_command, arguments, fault, variables={"TMPDIR": str(tmpdir), "CUDA_VISIBLE_DEVICES": ""})
    return Ended(done.returncode, done.stdout, done.stderr)


def _command(arguments, fault):
    import torch

    torch.set_num_threads(1)
    if fault:
        fault()
    forked.command(*arguments, "--json")
