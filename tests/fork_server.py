"""Prepares the process from which `tests/forked.py` forks all others. Only that process imports this module."""

import gc
from contextlib import suppress
from importlib import import_module
from multiprocessing import forkserver

from cdnet.report import plots
from cdnet.report.html import templates_of
from tests.blank_charts import BLANK
from tests.forked_workers import fork_workers

_LIBRARIES = "torch._dynamo timm sklearn.manifold kfp.dsl skimage.morphology openslide pyarrow.dataset pytest"
_OWN_MODULES = """
    cli.main cli.summary operations.commands slides.stream slides.tiling pretrain.loop mil.evaluation report.page
    report.slide_sheet report.qupath operations.export stages.promote operations.garbage models.folder terminal
    artifacts.embedder mil.classifier_file slides.sources.openslide slides.pyramid
"""

gc.disable()
for name in [*_LIBRARIES.split(), *(f"cdnet.{name}" for name in _OWN_MODULES.split())]:
    with suppress(ImportError):  # The GPU benchmark runs tests where the cloud libraries are absent.
        import_module(name)
templates = templates_of("cdnet.report")
for name in templates.list_templates(["html"]):
    templates.get_template(name)
gc.freeze()  # A collection in a forked process would otherwise copy every page that holds an object.
gc.enable()

plots.save = lambda draw, formats: [BLANK] * len(formats)
fork_workers(True)
forkserver._forkserver.ensure_running = lambda: None  # A forked process would start a server of its own.
