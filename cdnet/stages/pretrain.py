"""The pretrain step: trains an encoder on the packs, here or as a TrainJob, or fetches the ones that were given."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from cdnet.artifacts import encoders, slide_table
from cdnet.artifacts.lineage import Lineage
from cdnet.cluster import trainjob
from cdnet.compute import Compute
from cdnet.errors import Refusal
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.pretrain import launch
from cdnet.stages import tile
from cdnet.store.outputs import Output
from cdnet.training_job.training import Training
from cdnet.wording import examples


def pretrain(run: Run) -> None:
    if not run.plan.trains_encoder:
        run.record(
            "pretrain", TaskResult(results=_results(run, [encoders.obtain(run, name) for name in run.plan.encoders]))
        )
        return

    run.receipts("pack", required=True)
    if failures := run.failures("pack"):
        slide_table.list_problems(run, failures)
        run.record("packed", TaskResult(results=slide_table.write_slide_table(run)))
        slide_table.refuse_if_too_many_failed(run)
    _refuse_lost_indices(run)
    training = Training(run)
    computed = not (found := training.encoder())
    output = found or _train(training)
    run.store.storage.remove(training.checkpoints)
    work = tally(int(computed), int(not computed), resumed_from_step=computed * output.facts["resumed_from_step"])
    # A TrainJob's first node leaves its record in the encoder's manifest.
    used = Compute(**output.facts.get("compute", {})) if computed else Compute()
    run.record(
        "pretrain", TaskResult(work=work, results=_results(run, [encoders.StoredEncoder.of(output)]), compute=used)
    )


def _refuse_lost_indices(run: Run) -> None:
    """Or the encoder would be trained without those slides, and again by the next run."""
    failed = run.failures("tile")
    expected = [slide for slide in run.plan.slides if slide.wanted and slide.pretrains and slide.slide_id not in failed]
    if lost := [slide.slide_id for slide in tile.pending(run, expected)]:
        raise Refusal(
            f"The tile indices of {examples(lost)} were lost or damaged during the run. Run again to make them."
        )


def _results(run: Run, stored: Sequence[encoders.StoredEncoder]) -> dict[str, Any]:
    for encoder in stored:
        Lineage.at(encoder.uri).remember(run, encoder.content)
    return {"encoder": stored[0].uri, "encoders": [asdict(encoder) for encoder in stored]}


def _train(training: Training) -> Output:
    if placed := trainjob.from_environment():
        from cdnet.training_job import train_job

        return train_job.train(training, *placed)
    return training.store_encoder(launch.pretrain, training.tell)
