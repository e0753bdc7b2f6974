"""Whether a run keeps its project's encoder or trains another."""

from cdnet.artifacts import encoders
from cdnet.artifacts.lineage import Lineage
from cdnet.cohort.text import normalize_column
from cdnet.graph import history
from cdnet.graph.plan import Plan
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.store.uris import is_file, is_intact, join
from cdnet.wording import count

_Tissue = tuple[str, float | None, str | None]
"""A slide's content, scale override, and regions and mask."""


def apply_encoder_policy(run: Run) -> None:
    """Gives the plan, once it is split, the project's encoder if that is to be kept."""
    plan = run.plan
    rules = run.settings.retrain
    if not {"pretraining", "promotion"} <= plan.phases or rules.encoder in (None, "on_change"):
        return
    found = _latest(run)
    if not found:
        run.note("The project has no encoder with these settings yet, so one is pre-trained.")
        return
    encoder, learnt = found
    changed = len({content for content, *_ in learnt ^ _training(plan)})
    keep = rules.encoder == "never" or changed <= rules.growth * len(learnt)
    limit = "is never" if rules.encoder == "never" else f"is on_growth, by {rules.growth * 100:g}%"
    run.note(
        f"The encoder is {'kept' if keep else 'trained again'}: it was given {count(len(learnt), 'slide')}, "
        f"{changed:,} have been added, removed or changed since, and retrain.encoder {limit}."
    )
    if keep:
        plan.encoders = [encoder]
        plan.keeps_encoder = True


def _latest(run: Run) -> tuple[str, set[_Tissue]] | None:
    """Returns the newest encoder that the project trained with this run's settings, and its training slides.

    It need not belong to the model in use. Otherwise, after one refusal, every new slide would cost a pre-training.
    One that was trained for the run's own targets comes first, since other slides may have another target's labels.
    """

    def pretrained(run_id: str) -> bool:  # a task's result is far quicker to read than a plan
        name = f"runs/{run_id}/pretrain-0.json"
        data = run.store.storage.read(name)
        return bool(data and TaskResult.parse(data, run.store.storage.uri(name)).work)

    tested = [slide for slide in run.plan.slides if slide.case and slide.case.side == "test"]
    of_another_target = None
    for past in history.runs(run.store.storage, filter(pretrained, history.run_ids(run.store.storage))):
        if not past.plan.pretrainings or _recipe(past.plan) != _recipe(run.plan):
            continue
        encoder = past.relocate(past.output("pretrain")["encoder"])
        if not (all(is_file(join(encoder, name)) for name in encoders.FILES) and is_intact(encoder)):
            continue
        if any(map(Lineage.at(encoder).named_by(run.plan).knows, tested)):
            continue
        found = encoder, _training(past.plan)
        if _targets(run.plan) <= _targets(past.plan):
            return found
        of_another_target = of_another_target or found
    return of_another_target


def _recipe(plan: Plan) -> object:
    tiling = plan.settings.tiling
    return plan.project, plan.settings.pretrain.recipe(), tiling.for_index(), tiling.apply_icc


def _targets(plan: Plan) -> set[str]:
    return set(map(normalize_column, plan.settings.cohort.targets))


def _training(plan: Plan) -> set[_Tissue]:
    return {(slide.content, slide.mpp, slide.annotations_content) for slide in plan.slides if slide.pretrains}
