import numpy as np
import pytest

from tests.support import write_bags, write_sheet

PATIENTS = 60


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A folder with features and a sheet. TP53 shows in one feature, and KRAS, which 15 slides lack, in another."""
    folder = tmp_path_factory.mktemp("small")
    random = np.random.default_rng(0)
    sheet = [("slide_id", "patient_id", "TP53", "KRAS", "purity", "months", "died")]
    bags = {}
    for n in range(PATIENTS):
        tp53, kras = n % 2, n % 3 == 0
        bags[f"S{n:02}"] = bag = (random.normal(size=(4, 4)) + np.array([tp53, kras, 0, 0])).astype(np.float32)
        labels = ("WT", "mutated")[tp53], ("WT", "mutated")[kras] if n >= 15 else ""
        number = bag[:, 2].mean() + random.normal(0, 0.3)
        sheet.append((f"S{n:02}", f"P{n:02}", *labels, f"{number:.3f}", f"{np.exp(3 - number):.1f}", int(n % 4 > 0)))
    write_bags(folder / "features.parquet", bags)
    write_sheet(folder / "labels.csv", sheet)
    return folder
