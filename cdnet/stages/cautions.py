"""In words: how a result was obtained, and what a reader must know before trusting it."""

from collections.abc import Iterator

from cdnet.events import count
from cdnet.stages.assessment import Assessment, Comparison
from cdnet.stages.dependence import Dependence
from cdnet.stages.lineage import Lineage
from cdnet.stages.run import Plan

_FEW_PATIENTS = 30
_LEAST_DEPENDENCE = 0.02


def protocol(plan: Plan, lineage: Lineage) -> Iterator[str]:
    assert plan.scheme
    if plan.scheme.outer_folds:
        yield f"Each patient was tested once, in one of {plan.scheme.outer_folds} folds; the figures pool the folds."
    unit = "patient" if all(slide.patient for slide in plan.slides if slide.case) else "slide"
    if not plan.scheme.patients_cross:
        yield f"No {unit} is on both sides."
    yield "Epochs, calibration and thresholds were chosen without the test slides."
    if not _seen_in_pretraining(plan, lineage):
        if lineage.complete and not lineage.nameless:
            yield "No test patient was among those that the encoder was pre-trained on."
        elif lineage.complete:
            yield (
                f"The encoder was pre-trained on no test slide, but {count(len(lineage.nameless), 'slide')} that it "
                "learnt from had no named patient: check that they are not from test patients."
            )
        else:
            yield "What the encoder was pre-trained on is not on record here: check that it leaves out these slides."
    yield "Intervals count patients, not slides. They show the uncertainty of this test set, not that of retraining."


def cautions(
    plan: Plan, lineage: Lineage, found: Assessment, dependence: Dependence | None, lost: int
) -> Iterator[str]:
    """`lost` slides ended empty or failed."""
    assert plan.scheme
    yield from plan.warnings
    yield from _about_sites(found)
    if seen := _seen_in_pretraining(plan, lineage):
        shared = "The folds share one label-free encoder. It" if plan.scheme.outer_folds else "The encoder"
        yield f"{shared} was pre-trained, without labels, on slides of {count(seen, 'test patient')}."
    if dependence and dependence.share < _LEAST_DEPENDENCE:
        yield "The features hardly depend on the 20× detail, so this CD-Net acts as a 5× encoder. Compare with vit@20x."
    if lineage.caveat:
        yield lineage.caveat
    if found.test_patients < _FEW_PATIENTS:
        yield f"With {count(found.test_patients, 'test patient')}, read the intervals rather than the values."
    if found.floor.lead and found.floor.lead["auc"].value is not None and not _leads(found.floor):
        yield f"This test does not show a gain over mean pooling, whose AUC is {found.floor.metrics['auc']}."
    if lost:
        yield f"{count(lost, 'slide')} ended empty or failed, and had no part in the figures."


def about_detail(found: Dependence | None) -> str:
    if not found:
        return "How much the features depend on the 20× detail was not measured: that needs the slides."
    return (
        f"Flattening all that is finer than 5× removes {found.share:.0%} of the features' variation, on "
        f"{count(found.tiles, 'tile')} of {count(found.slides, 'slide')}. At 0% the 20× input is ignored."
    )


def _about_sites(found: Assessment) -> Iterator[str]:
    if found.site_alone and ((auc := found.site_alone.metrics["auc"]).low or 0) > 0.5:
        yield f"The site alone predicts the label, with an AUC of {auc}. Stain or scanner may stand in for the disease."
    if found.site_held_out and _leads(found.site_held_out):
        yield f"At sites that the classifier has not seen, the AUC falls to {found.site_held_out.metrics['auc']}."


def _leads(other: Comparison) -> bool:
    """Whether the usual AUC is the higher beyond doubt."""
    return bool(other.lead and (other.lead["auc"].low or 0) > 0)


def _seen_in_pretraining(plan: Plan, lineage: Lineage) -> int:
    assert plan.scheme
    tested = plan.scheme.tested
    return len({s.case.patient for s in plan.slides if s.case and s.case.side in tested and lineage.knows(s)})
