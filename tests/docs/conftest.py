"""The reader's folder: a small cohort under every name that the pages give one, and a store with two runs."""

import builtins
import hashlib
import re
import shutil
from contextlib import chdir, nullcontext

import pytest
from kfp.local import subprocess_task_handler
from kfp.local.config import LocalExecutionConfig

from cdnet.components import task
from cdnet.config.settings import PRESETS, flatten
from cdnet.operations.demo import draw_cohort
from tests.kfp_local import execute_task
from tests.ops.commands import result
from tests.support import write_sheet

SHORT = dict(flatten(PRESETS["tiny"])) | {"pretrain.max_steps": 4, "mil.epochs": 5, "mil.folds": 2, "mil.site_folds": 0}
"""What every preset is, here."""


def run_task_here(full_command, env_vars=None):
    """In place of the process that `kfp.local` starts for a task, whose imports would be most of the time."""
    execute_task(full_command)
    return 0


@pytest.fixture(scope="module")
def quick():
    with pytest.MonkeyPatch.context() as patch:
        for name in PRESETS:
            patch.setitem(PRESETS, name, SHORT)
        patch.setattr(subprocess_task_handler, "run_local_subprocess", run_task_here)
        patch.setattr(task, "reporting", nullcontext)
        patch.setattr(task, "log_event", lambda event: print(event.as_line()))
        yield


def lay_out(folder):
    """Ten patients from five sites, named as in TCGA and downloaded as `gdc-client` does."""
    draw_cohort(drawn := folder / "drawn", patients=10)
    (folder / "slides").mkdir()
    sheet, clinical = [("slide_id", "patient_id", "label")], [("case_submitter_id", "ajcc_pathologic_stage")]
    listed = {"LUAD": [], "LUSC": []}
    for n, source in enumerate(sorted(drawn.glob("slides/*-1.svs"))):
        patient, label, data = f"TCGA-A{n // 2}-000{n}", [*listed][n % 2], source.read_bytes()
        slide = source.rename(folder / f"slides/{patient}-01Z-00-DX1.svs")
        (folder / f"id{n}").mkdir()
        shutil.copy(slide, folder / f"id{n}")
        sheet.append((slide.stem, patient, label))
        clinical.append((patient, f"Stage {'I' * (1 + n % 2)}"))
        listed[label].append(f"id{n}\t{slide.name}\t{hashlib.md5(data).hexdigest()}\t{len(data)}\n")
    write_sheet(folder / "labels.csv", sheet)
    mutations = [(slide, patient, int(label == "LUAD"), int(label == "LUSC")) for slide, patient, label in sheet[1:]]
    write_sheet(folder / "mutations.csv", [("slide_id", "patient_id", "TP53", "KRAS"), *mutations])
    write_sheet(folder / "TEST_ID.csv", [row[:1] for row in sheet[1:3]])
    (folder / "clinical.tsv").write_text("\n".join(map("\t".join, clinical)))
    manifests = {f"{start}TCGA-{label}.txt": listed[label] for label in listed for start in ("", "gdc_manifest-")}
    for name, lines in (manifests | {"gdc_manifest.txt": listed["LUAD"] + listed["LUSC"]}).items():
        (folder / name).write_text("".join(["id\tfilename\tmd5\tsize\n", *lines]))
    for name in ("a.svs", "slides/a.svs", "new/a.svs", "new-slides/a.svs"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(drawn / "slides/D00-2.svs", folder / name)
    (folder / "camelyon").symlink_to("slides")
    shutil.rmtree(drawn)


@pytest.fixture(scope="module")
def first_folder(quick, tmp_path_factory):
    """The folder, and what the pages' placeholders stand for in it."""
    lay_out(folder := tmp_path_factory.mktemp("reader"))
    with chdir(folder):
        run = ("run", "--slides", "slides", "--labels", "labels.csv")
        first, second = result(*run), result(*run, "--set", "mil.classifier=mean_pooling")
        result("models", "promote", first["run"])  # These runs are so short that they count as trials.
        result("export", "--features", first["feature_set"], "--format", "trident", "--out", "trident_job")
    places = {name: first[name.lower()] for name in ("MODEL", "ENCODER", "FEATURE_SET")}
    places |= dict.fromkeys(("CDNET", "VIT"), first["encoder"])
    places = {name: re.sub(r".*/(?=cdnet-store/)", "", uri) for name, uri in places.items()}
    return folder, places | {"RUN": second["run"]}


@pytest.fixture
def places(first_folder, tmp_path, monkeypatch):
    """Moves to a copy of that folder."""
    monkeypatch.chdir(shutil.copytree(first_folder[0], tmp_path / "reader", symlinks=True))
    for owner, name in ((LocalExecutionConfig, "instance"), (builtins, "print")):  # a page may start `kfp.local`
        monkeypatch.setattr(owner, name, getattr(owner, name))
    return first_folder[1]
