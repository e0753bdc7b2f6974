"""Trains an encoder on the packs, on this machine, on the nodes of a Slurm job or as a TrainJob."""

import os

from cdnet.artifacts import encoders, packs, tile_index
from cdnet.artifacts.encoders import EncoderList, StoredEncoder
from cdnet.artifacts.slide_table import write_slide_table
from cdnet.cluster import trainjob
from cdnet.compute import Compute
from cdnet.config.known_encoders import LAPTOP_ENCODER
from cdnet.errors import Refusal
from cdnet.graph.costs import Cost, Forecast
from cdnet.graph.failures import stop_before_training, warn_of_slides
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.pretrain import launch
from cdnet.pretrain.schedule import estimate_seconds, plan_schedule
from cdnet.store.outputs import Output
from cdnet.training_job.node import train_as_node
from cdnet.training_job.training import Training
from cdnet.wording import count, examples

_CHECKPOINT_BYTES = {"tiny": 2e7, "small": 1.5e9, "medium": 2e9}


class PretrainStage(Stage[EncoderList]):
    resources = "launcher"
    folders = {
        "checkpoints": Folder("unfinished training"),
        "encoder": Folder("encoders", keep="always"),  # No second training gives the same one.
    }
    unit = "tiles"

    def run(self, run: Run) -> TaskResult:
        table = _check_slides(run)
        training = Training(run)
        stored = training.encoder()
        output = stored or _train(training)
        run.store.storage.remove(training.checkpoints)
        results = {**table, **encoders.register(run, [StoredEncoder.of(output)])}
        if stored:
            return TaskResult(work=tally(0, 1, resumed_from_step=0), results=results)
        work = tally(1, 0, resumed_from_step=output.facts["resumed_from_step"])
        # A TrainJob's first node leaves its record in the encoder's manifest.
        return TaskResult(work=work, results=results, compute=Compute(**output.facts.get("compute", {})))

    def assist(self, run: Run) -> None:
        training = Training(run)
        if not training.encoder():
            train_as_node(training, training.tell)

    def needs_worker(self, run: Run) -> bool:
        return Training(run).encoder() is None

    def estimate(self, run: Run, forecast: Forecast) -> Cost:
        """Refuses a cohort that is too small for the schedule."""
        n_tiles = sum(packs.n_tiles(run.settings.pretrain, tiled) for tiled in packs.training_slides(forecast.slides))
        stored = packs.trained_encoders(run, forecast.slides)
        schedules = [
            plan_schedule(n_tiles, settings) for name, settings in run.plan.pretrainings.items() if not stored[name]
        ]
        for warning in dict.fromkeys(schedule.warning for schedule in schedules if schedule.warning):
            run.warn(warning)
        if schedules:
            run.note(f"Pre-training takes {count(schedules[0].steps, 'step')} on {count(n_tiles, 'tile')}.")
        if schedules and not forecast.gpus and run.settings.pretrain.size != "tiny":
            run.note(f"Without a GPU, a published encoder is far quicker: add --encoder {LAPTOP_ENCODER}.")
        seconds = sum(estimate_seconds(one, one.settings, forecast.gpus, forecast.cores) for one in schedules)
        work = tally(len(schedules), len(stored) - len(schedules))
        return Cost(work, seconds, len(schedules) * _CHECKPOINT_BYTES[run.settings.pretrain.size])


STAGE = PretrainStage()


def _check_slides(run: Run) -> dict[str, object]:
    """Refuses to train on too few of the slides. Returns a new slide table if packing has lost any."""
    failures = run.failures()
    expected = [slide for slide in run.plan.slides if slide.wanted and slide.pretrains]
    untiled = {slide.slide_id for slide in tile_index.missing(run, expected)}
    # Otherwise the encoder would be trained without those slides, and then again by the next run.
    if lost := sorted(untiled - failures.keys()):
        raise Refusal(f"The tile indices of {examples(lost)} were lost or damaged during the run. Run it again.")
    unpacked = {slide.slide_id for slide in expected if slide.slide_id in failures} - untiled
    if not unpacked:
        return {}
    warn_of_slides(run, {slide_id: failures[slide_id] for slide_id in unpacked}, "failed")
    table = write_slide_table(run)
    stop_before_training(run, table)
    return dict(table)


def _train(training: Training) -> Output:
    if launch.AS_NODE_VARIABLE in os.environ:
        encoder = train_as_node(training, training.tell)
        assert encoder, "Only the first node runs the stage."
        return encoder
    if on_cluster := trainjob.from_environment():
        from cdnet.training_job import train_job

        return train_job.train(training, *on_cluster)
    return training.store_encoder(launch.pretrain, training.tell)
