"""Chooses the model for a prediction: the one that --model names, or else the only model in use that matches."""

import shlex
from typing import TYPE_CHECKING, NamedTuple

from cdnet.artifacts.model import ModelCard
from cdnet.cohort.text import normalize_column
from cdnet.config.cohort import DEFAULT_TARGET
from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.promotion.registry import Registry, only_registry, registries, require_registries
from cdnet.store.outputs import open_storage
from cdnet.store.storage import Storage
from cdnet.store.uris import absolute
from cdnet.wording import examples

if TYPE_CHECKING:
    from cdnet.planning.request import Request


class ChosenModel(NamedTuple):
    uri: str
    card: ModelCard
    target: str | None


def choose_model(run: Run, request: "Request") -> ChosenModel:
    """Returns the model, and tells the user which one it is and what it predicts."""
    if request.model:
        uri = absolute(request.model)
        card = ModelCard.at(uri)
        target = card.target or request.target
        if request.target and normalize_column(request.target) != normalize_column(str(target)):
            raise Refusal(f"The model {uri} predicts {target}, and --target is {request.target}. Leave out --target.")
        source = "Using the model"
    else:
        registry = _choose_registry(request)
        in_use = registry.succession[-1]
        uri = registry.uri(in_use)
        target = registry.target
        card = ModelCard.at(uri)
        kind = "trial run" if in_use.cut_short else "run"
        source = f"Using the model of {kind} {in_use.run} in project {registry.project}:"
    run.note(f"{source} {uri}")
    about = examples(card.classes) or card.task_settings.kind
    run.note(f"It predicts {target or 'a target that it does not record'} ({about}).")
    if card.learnt_from.caveat:
        run.warn(f"The model's encoder was not fully pre-trained. {card.learnt_from.caveat}")
    return ChosenModel(uri, card, target)


def _choose_registry(request: "Request") -> Registry:
    storage = open_storage(request.store)
    target = request.target or _target_in_settings(request, storage)
    found = require_registries(storage, request.project, target, "`cdnet run` makes one, or name one with --model.")
    if request.project:
        return only_registry(found)

    usable = []
    hints = []
    for registry in found:
        if registry.is_demo or registry.succession[-1].is_provisional:
            kind = "the demo's" if registry.is_demo else "a trial's"
            hints.append(f"for {kind}, add `--project {registry.project} --target {shlex.quote(registry.target)}`")
        else:
            usable.append(registry)
    if not usable:
        raise Refusal(
            "The only models in use come from the demo or from trial runs, whose pre-training was cut short. "
            f"Train a full model with `cdnet run`, or ask for one of these: {examples(hints)}."
        )
    return only_registry(usable)


def _target_in_settings(request: "Request", storage: Storage) -> str | None:
    """Returns the target that `cohort.label_column` names, so that the settings that trained a model also choose it."""
    column, *others = request.settings.cohort.targets
    if others or column == DEFAULT_TARGET:
        return None
    # Another hospital's sheet may have its own name for the target's column.
    only_names_a_column = request.sheets and not registries(storage, request.project, column)
    return None if only_names_a_column else column
