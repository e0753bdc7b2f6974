from cdnet.config.settings import load_settings
from cdnet.operations.demo import draw_cohort
from cdnet.operations.doctor import access


def test_regions_for_later_slides_only_do_not_fail_the_first(tmp_path):
    draw_cohort(tmp_path, patients=3)
    (tmp_path / "D02-1.geojson").write_text("[]")
    settings = load_settings(pairs=[f"cohort.regions={tmp_path}"])
    said = access.slides([str(tmp_path / "slides")], str(tmp_path / "store"), settings)
    assert said == "4 slides, with 12 tiles on the first 3."
