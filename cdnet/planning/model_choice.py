"""Which model a prediction uses: the one that is named, or else the one that is plainly meant."""

import shlex
from typing import TYPE_CHECKING, NamedTuple

from cdnet.artifacts.model import ModelCard
from cdnet.cohort.text import normalize_column
from cdnet.errors import Refusal
from cdnet.graph.plan import DEFAULT_TARGET
from cdnet.graph.run import Run
from cdnet.promotion.registry import Registry, registries, the_only, with_a_model
from cdnet.store.outputs import open_storage
from cdnet.store.storage import Storage
from cdnet.store.uris import absolute
from cdnet.wording import examples

if TYPE_CHECKING:
    from cdnet.planning.request import Request


class Chosen(NamedTuple):
    uri: str
    card: ModelCard
    target: str | None


def choose_model(run: Run, request: "Request") -> Chosen:
    """Tells the user which model it is, and what that predicts."""
    if request.model:
        uri = absolute(request.model)
        card = ModelCard.at(uri)
        target = card.target or request.target
        if request.target and normalize_column(request.target) != normalize_column(str(target)):
            raise Refusal(f"The model {uri} predicts {target}, and --target is {request.target}.")
        source = "Using the model"
    else:
        registry = _registry_meant(request)
        in_use = registry.succession[-1]
        uri, target = registry.uri(in_use), registry.target
        card = ModelCard.at(uri)
        source = f"Using the model of {'trial ' * in_use.cut_short}run {in_use.run} in project {registry.project}:"
    run.note(f"{source} {uri}")
    run.note(f"It predicts {target or 'a target that it does not record'} ({examples(card.classes)}).")
    return Chosen(uri, card, target)


def _registry_meant(request: "Request") -> Registry:
    storage = open_storage(request.store)
    target = request.target or _target_in_settings(request, storage)
    found = with_a_model(storage, request.project, target, advice="`cdnet run` makes one, or name one with --model.")
    if request.project:
        return the_only(found)
    if fit := [one for one in found if not (one.is_the_demos or one.succession[-1].is_provisional)]:
        return the_only(fit)
    choices = [
        f"--project {one.project} --target {shlex.quote(one.target)} ({'the demo' if one.is_the_demos else 'a trial'})"
        for one in found
    ]
    raise Refusal(
        "No model in use is fit for real slides: the demo's and a trial's are taken only when asked for. "
        f"`cdnet run` makes one, if its pre-training is not cut short. To try one all the same, add: {examples(choices)}"
    )


def _target_in_settings(request: "Request", storage: Storage) -> str | None:
    """The settings that trained a model also choose it."""
    column = request.settings.cohort.label_column
    if column == DEFAULT_TARGET:
        return None
    # Another hospital's sheet may have its own name for the target's column.
    only_names_a_column = request.sheets and not registries(storage, request.project, column)
    return None if only_names_a_column else column
