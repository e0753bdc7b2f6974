"""The pretrain step: trains an encoder on the packs, or fetches the ones that were given."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cdnet.errors import Refusal
from cdnet.pretrain.schedule import plan_schedule
from cdnet.stages import encoders, ledger, pack, tile
from cdnet.stages.lineage import Lineage
from cdnet.stages.run import Receipt, Run, tally
from cdnet.stages.tile import Tiled


def pretrain(run: Run) -> None:
    if not run.plan.trains_encoder:
        run.record(
            "pretrain", Receipt(results=_results(run, [encoders.obtain(run, name) for name in run.plan.encoders]))
        )
        return

    run.receipts("pack", required=True)
    if failures := run.failures("pack"):
        ledger.list_problems(run, failures)
        run.record("packed", Receipt(results=ledger.write_ledger(run)))
        ledger.refuse_if_too_many_failed(run)
    members = pack.members(tile.usable(run, run.plan.slides, "pack"))
    key = pack.encoder_key(run, members)
    output, computed = run.store.ensure("encoder", key, lambda folder: _train(run, members, key, folder))
    run.store.objects.remove(f"checkpoints/{key}")
    work = tally(int(computed), int(not computed), resumed_from_step=computed * output.facts["resumed_from_step"])
    run.record("pretrain", Receipt(work=work, results=_results(run, [encoders.Stored.at(output.uri())])))


def _results(run: Run, stored: Sequence[encoders.Stored]) -> dict[str, Any]:
    for encoder in stored:
        Lineage.at(encoder.uri).remember(run, encoder.content)
    return {"encoder": stored[0].uri, "encoders": [asdict(encoder) for encoder in stored]}


def _train(run: Run, members: Sequence[Tiled], key: str, folder: Path) -> dict[str, Any]:
    from cdnet.pretrain import launch

    packs = [found for member in members if (found := run.store.find("pack", pack.key(run, member)))]
    if len(packs) < len(members):
        raise Refusal("Packs were removed from the store during the run. Run again to make them anew.")
    schedule = plan_schedule(sum(found.facts["n_tiles"] for found in packs), run.settings.pretrain)
    told = False

    def on_progress(progress: launch.Progress) -> None:
        nonlocal told
        if progress.resumed_from_step and not told:
            run.note(f"Pre-training resumes from its checkpoint at step {progress.resumed_from_step:,}.")
            told = True
        figures = f"loss {progress.loss:.3f}, {progress.tiles_per_second:,.0f} tiles/s" if progress.loss else ""
        run.progress("pretrain", progress.step, progress.steps, figures)

    outcome = launch.pretrain(
        [found.path(pack.FILE) for found in packs],
        run.settings.pretrain,
        checkpoints=run.store.objects.workspace(f"checkpoints/{key}"),
        out=folder,
        on_progress=on_progress,
    )
    lineage = Lineage.of(member.slide for member in members)
    lineage.caveat = schedule.warning
    lineage.save(folder)
    return {"steps": outcome.steps, "resumed_from_step": outcome.resumed_from_step}
