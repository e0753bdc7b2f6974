"""A model that finds a planted purple region, trained once on drawn slides."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch

import cdnet
from cdnet.config.pretrain import PretrainSettings
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from tests.prediction.planting import CLASSES, QUICK, picture
from tests.slides.drawing import write_slide
from tests.support import write_sheet


def untrained(name, folder):
    torch.manual_seed(0)
    part = describe_trained(PretrainSettings(encoder=name, size="tiny", input_scaling="he"))
    cdnet.save_encoder(Encoder([part], [part.build()]), folder)
    return folder


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return _study(tmp_path_factory.getbasetemp() / "study")


@cache
def _study(home):
    """pytest would make it again for each folder that imports the fixture."""
    (home / "slides").mkdir(parents=True)
    sheet = [("slide_id", "patient_id", "label")]
    for n in range(20):
        planted = [(n // 2 % 3, n // 6 % 2)] if n % 2 else []
        write_slide(home / f"slides/s{n:02}.svs", picture(3, 2, planted, seed=n), levels=(1, 16))
        sheet.append((f"s{n:02}", f"p{n:02}", CLASSES[n % 2]))
    labels, store = write_sheet(home / "labels.csv", sheet), home / "store"
    embedded = cdnet.embed(home / "slides", untrained("cdnet", home / "encoder"), store=store)
    evaluated = cdnet.evaluate(embedded.feature_set, labels, store=store, **QUICK)
    return SimpleNamespace(
        home=home,
        store=store,
        labels=labels,
        feature_set=embedded.feature_set,
        model=evaluated.model,
        evaluated=evaluated,
        vit=untrained("vit@20x", home / "vit"),
    )
