"""How much of a study is left to do."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from cdnet.artifacts import encoders, slide_table
from cdnet.cohort.splits import check_split
from cdnet.events import Event
from cdnet.graph.estimates import forecast
from cdnet.graph.results import tally
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.planning.study import Study
from cdnet.stages import pack, tile
from cdnet.wording import count, duration


def dry_run(study: Study) -> dict[str, Any]:
    """Slides are tiled in memory, and nothing is stored."""
    tiled, failures = tile.rehearse(study.run)
    slide_table.list_problems(study.run, failures)
    slide_table.refuse_if_too_many_failed(study.run, failures)
    outlook = look_ahead(study, [found for found in tiled if found.slide.wanted and found.n_tiles])
    cached = sum(found.output is not None for found in tiled)
    outlook["work"] = {"tile": tally(len(tiled) - cached, cached, failed=len(failures)), **outlook["work"]}
    return {"dry_run": outlook | {"encoders": study.design.names}}


def look_ahead(study: Study, usable: Sequence[TiledSlide]) -> dict[str, Any]:
    """Each row is forecast as a run of its own, and what the rows share is counted once."""
    assert study.run.plan.scheme
    check_split([found.slide.case for found in usable if found.slide.case], study.run.plan.scheme, False)
    said: dict[Event, None] = {}

    def alone(**changes: Any) -> Run:
        return Run(study.run.plan.model_copy(update={"goal": "run", "encoders": []} | changes), said.setdefault)

    trainings = {name: alone(settings=study.settings_for(name)) for name in study.design.trained}
    outlooks = {name: forecast(run, usable) for name, run in trainings.items()}
    counted = [("pretrain", outlook) for outlook in outlooks.values()]
    counted += [("pack", o) for o in sorted(outlooks.values(), key=lambda o: o["work"]["pack"]["computed"])[-1:]]
    stored = {
        name: output.uri()
        for name, run in trainings.items()
        if (output := run.store.find("encoder", pack.encoder_key(run, pack.members(usable))))
    }
    for parts in study.design.rows:
        if untrained := [outlooks[part] for part in parts if part in trainings and part not in stored]:
            outlook = max(untrained, key=lambda outlook: outlook["hours"])
        else:
            outlook = forecast(alone(encoders=[encoders.check("+".join(stored.get(p, p) for p in parts))]), usable)
        counted += [("embed", outlook), ("evaluate", outlook)]

    work, hours, disk_gb = defaultdict[str, Counter[str]](Counter), 0.0, 0.0
    for stage, outlook in counted:
        if stage in outlook["work"]:
            work[stage].update(outlook["work"][stage])
        cost = outlook["stages"].get(stage, {})
        hours, disk_gb = hours + cost.get("hours", 0), disk_gb + cost.get("disk_gb", 0)
    for event in said:
        if event.kind == "warning":
            study.run.listener(event)
    if hours:
        rows, to_train = count(len(study.design.rows), "encoder"), len(trainings) - len(stored)
        study.run.note(
            f"{rows}, {to_train} to pre-train: about {duration(hours * 3600)}, one after another, "
            f"and {disk_gb:,.1f} GB of disk."
        )
    ordered = {stage: dict(work[stage]) for stage in ("pack", "pretrain", "embed") if stage in work}
    return {"n_tiles": sum(found.n_tiles for found in usable), "hours": hours, "disk_gb": disk_gb, "work": ordered}
