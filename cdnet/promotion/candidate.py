"""A run's model, as a candidate for use."""

from dataclasses import dataclass
from typing import Any, Self

from cdnet.artifacts import without_edits
from cdnet.artifacts.model import ModelCard
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.promotion.registry import Decision, Registry
from cdnet.statistics.estimate import Estimate
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.store.uris import join, local_path, parent, relative

_ALWAYS_IN_FINGERPRINTS = {
    *("classifier", "epochs", "lr", "weight_decay", "decay_attention", "folds", "seeds", "seed"),
    *("site_folds", "outputs", "positive_class"),
}


@dataclass(frozen=True)
class Candidate:
    run: Run
    model: str
    predictions: str
    """Those of the test slides, as they were before any edits in the viewer."""
    card: ModelCard
    slides: list[PlannedSlide]
    """The slides that it learnt from or was tested on. The test slides are unedited, so that edits cannot win the gate."""
    metrics: dict[str, Estimate]
    edits_problem: str = ""
    """Why the test slides could not be scored without their edits."""

    @classmethod
    def of(cls, run: Run) -> Self:
        evaluated = run.output("evaluate")
        model = run.relocate(evaluated["model"])
        predictions = run.require_file(evaluated["predictions"])
        scored = set(tables.read_table(local_path(predictions))["slide_id"].to_pylist())
        slides = [slide for slide in run.plan.slides if slide.slide_id in scored]
        metrics = {name: Estimate(**estimate) for name, estimate in evaluated["metrics"].items()}
        card = ModelCard.at(model)
        edits = evaluated.get("test_edits", {})
        if edits.get("without_edits"):
            predictions = run.require_file(join(parent(predictions), without_edits.FILE))
            scored = set(tables.read_table(local_path(predictions))["slide_id"].to_pylist())
            held_out = {slide.slide_id for slide in run.plan.slides if slide.case and slide.case.side == "test"}
            slides = [slide for slide in slides if slide.slide_id not in held_out]
            tested = held_out & scored
            slides += [slide.unedited() for slide in run.plan.slides if slide.slide_id in tested]
            metrics[card.task.metric] = Estimate(**edits["without_edits"])
        return cls(run, model, predictions, card, slides, metrics, edits.get("problem", ""))

    @property
    def training_fingerprint(self) -> str:
        """A digest of what it was made from. With more test slides, it is still the model that was rolled back."""
        card = self.card
        # A setting that is at its default is left out, unless fingerprints have always had it.
        settings = card.mil.model_dump(include=_ALWAYS_IN_FINGERPRINTS) | card.mil.model_dump(exclude_defaults=True)
        settings |= card.model_dump(include={"task_settings", "covariates"}, exclude_defaults=True)
        tiling = card.tiling and card.tiling.for_index() | card.tiling.model_dump(exclude_defaults=True)
        return digest(card.encoder, tiling, settings, self._cases(tested=False))

    @property
    def test_fingerprint(self) -> str:
        """A digest of the test slides and the settings that the gate judges it with."""
        return digest(self.run.settings.retrain, self._cases(tested=True))

    @property
    def target(self) -> str:
        return self.run.settings.cohort.target

    @property
    def is_trial(self) -> bool:
        """Whether its pre-training was cut short. An encoder that the user named is their own choice."""
        plan = self.run.plan
        return bool(self.card.learnt_from.caveat) and bool(plan.pretrainings or plan.keeps_encoder)

    def registry(self) -> Registry:
        assert self.run.plan.project
        return Registry(self.run.store.storage, self.run.plan.project, self.target)

    def decision(self, **fields: Any) -> Decision:
        plan = self.run.plan
        demo_folder = join(self.run.first_store or plan.store, "demo")
        return Decision(
            target=self.target,
            run=plan.run_id,
            model=relative(self.model, plan.store),
            basis=self.training_fingerprint,
            metric=self.card.task.metric,
            score=self.metrics[self.card.task.metric],
            auc=self.metrics.get("auc", Estimate()),
            cut_short=self.is_trial,
            demo=all(slide.path.startswith(f"{demo_folder}/") for slide in self.slides),
            **fields,
        )

    def _cases(self, tested: bool) -> list[str]:
        digests = []
        for slide in self.slides:
            if slide.case and (slide.case.side == "test") == tested:
                label = normalize_name(slide.case.label)
                covariates = [slide.clinical.get(covariate.name) for covariate in self.card.covariates]
                about = label, slide.case.validates, *covariates
                digests.append(digest(slide.content, slide.mpp, slide.annotations_content, *about))
        return sorted(digests)


def why_unusable(model: str) -> str | None:
    """Returns what is wrong with a stored model's files, if anything is."""
    try:
        ModelCard.at(model).check_folder(model)
        local_path(model)  # This checks every file.
    except Refusal as error:
        return str(error)
    return None
