"""A study's steps, in order. One that comes before a loop finishes what is cached, and lists what is left."""

from dataclasses import replace

from cdnet.artifacts import encoders, slide_table
from cdnet.artifacts.dependence import record_dependence
from cdnet.executors import local
from cdnet.graph.monitor import watched
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.shards import busy
from cdnet.planning.study import Study
from cdnet.stages import pack, tile
from cdnet.stages.collect import collect
from cdnet.stages.evaluate import is_stored
from cdnet.stages.pretrain import pretrain
from cdnet.stages.study_outlook import look_ahead
from cdnet.stages.survey import survey

Shards = list[tuple[str, int]]
"""Each a plan's URI and a shard's number."""


def to_pack(study: Study) -> Shards:
    """Stops a study that cannot succeed. The packs serve every encoder, so the first that needs them makes them."""
    run = study.run
    survey(Run(run.plan.model_copy(update={"goal": "tile"}), run.listener))
    slide_table.refuse_if_too_many_failed(run)
    look_ahead(study, tile.usable(run, run.plan.slides))
    for name in study.design.given:
        encoders.obtain(run, name)  # a wrong name or a closed network must not show only after days of pre-training
    if not (members := [_begin(study.training(number)) for number in range(len(study.design.trained))]):
        return []
    packer = next((member for member in members if pack.pending(member, member.plan.slides)), members[0])
    return [(packer.uri, number) for number in busy(packer, "pack")]


def to_pretrain(study: Study) -> list[int]:
    members = [study.training(number) for number in range(len(study.design.trained))]
    failures = {name: why for member in members for name, why in member.failures("pack").items()}
    left = []
    for number, member in enumerate(members):
        lacking = {tiled.slide.slide_id for tiled in pack.pending(member, member.plan.slides)}
        for shard in range(member.plan.shards):
            member.record(
                "pack", TaskResult(failures={name: failures[name] for name in lacking & failures.keys()}), shard
            )
        key = pack.encoder_key(member, pack.members(tile.usable(member, member.plan.slides, "pack")))
        if member.store.find("encoder", key):
            _pretrain(_quiet(member))
        else:
            left.append(number)
    return left


def pretrain_one(run: Run, number: int) -> None:
    study = Study.of(run)
    run.note(f"Pre-training {study.design.trained[number]} ({number + 1} of {len(study.design.trained)}).")
    _pretrain(study.training(number))


def to_embed(study: Study) -> Shards:
    with watched(run := _begin(study.embedding())):
        pretrain(run)
        return [(run.uri, number) for number in busy(run, "embed")]


def to_evaluate(study: Study) -> list[int]:
    with watched(run := study.embedding()):
        collect(run)
        slide_table.refuse_if_too_many_failed(run)
        record_dependence(run)
        run.finish()
    left = []
    for number, member in enumerate(study.evaluations()):
        member.save()
        if is_stored(member):
            local.execute(_quiet(member))
        else:
            left.append(number)
    return left


def evaluate_one(run: Run, number: int) -> None:
    study = Study.of(run)
    run.note(f"Evaluating {study.design.names[number]} ({number + 1} of {len(study.design.names)}).")
    local.execute(study.evaluations()[number])


def _begin(member: Run) -> Run:
    """Stores the plan, and finds the indices that the study's own run made."""
    member.save()
    busy(_quiet(member), "tile")
    return member


def _pretrain(member: Run) -> None:
    with watched(member):
        pretrain(member)
        member.finish()


def _quiet(run: Run) -> Run:
    return replace(run, listener=lambda _: None)
