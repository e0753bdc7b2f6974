"""A Kubeflow installation, used through cdnet's commands and inspected through Kubeflow's own client."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property

import kfp

from cdnet.cluster.kubeflow import FINAL_STATES
from tests.ops.lab import QUICK
from tests.servers import wait_for
from tests.support import command

RUN_SECONDS = 3600
"""How long one run may take, which allows for starting a node and pulling the image."""
POLL_SECONDS = 5


@dataclass
class Installation:
    host: str
    namespace: str
    account: str
    cluster: list[str]
    """The cluster options, such as `--image`."""
    name: str
    """The name of the experiment and of the schedule, which no earlier use of the suite had."""
    folder: str

    @property
    def store(self):
        return f"{self.folder}/store"

    @property
    def cohort(self):
        """The options of a run on the small cohort."""
        places = ["--slides", f"{self.folder}/slides", "--labels", f"{self.folder}/labels.csv", "--store", self.store]
        settings = [word for pair in QUICK for word in ("--set", pair)]
        return [*places, "--preset", "tiny", *settings]

    @property
    def address(self):
        return ["--host", self.host, "--namespace", self.namespace]

    @cached_property
    def client(self):
        return kfp.Client(self.host, namespace=self.namespace, existing_token=os.environ.get("CDNET_KUBEFLOW_TOKEN"))

    def submit_command(self, *options):
        return command(
            "submit", *self.address, "--experiment", self.name, "--shards", 2, "--follow", "--json", *options
        )

    def submit(self, *options, state="SUCCEEDED"):
        """Follows a run to its end, and returns what the command printed."""
        done = subprocess.run(self.submit_command(*options), capture_output=True, text=True, timeout=RUN_SECONDS)
        assert done.stdout, done.stderr
        printed = json.loads(done.stdout) | {"stderr": done.stderr, "status": done.returncode}
        assert printed.get("state") == state, done.stderr
        return printed

    def compile(self, module, file):
        subprocess.run([sys.executable, "-m", module, "--compile", file, *self.cluster], check=True)
        return file

    def tasks_of(self, run_id):
        """Returns the name and the state of everything that Kubeflow lists for the run."""
        tasks = self.client.get_run(run_id).run_details.task_details
        return [(task.display_name, task.state) for task in tasks]

    def runs(self):
        """Returns the runs of this experiment, oldest first."""
        experiment = self.client.create_experiment(self.name, namespace=self._profile)
        found = self.client.list_runs(page_size=100, experiment_id=experiment.experiment_id, sort_by="created_at")
        return found.runs or []

    def terminate_runs(self):
        for run in self.runs():
            if run.state not in FINAL_STATES:
                self.client.terminate_run(run.run_id)

    def final_state(self, run_id):
        wait_for(lambda: self.client.get_run(run_id).state in FINAL_STATES, RUN_SECONDS, POLL_SECONDS)
        return self.client.get_run(run_id).state

    @property
    def _profile(self):
        return self.namespace if self.client.get_kfp_healthz().multi_user else None
