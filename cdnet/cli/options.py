"""The options that several commands have."""

from pathlib import Path
from typing import Annotated

from typer import Option

ENCODER = "A stored encoder's folder, a published model such as uni or resnet18@20x, or two joined by +."
SHEETS = "CSV, TSV, .xlsx, a GDC manifest or a clinical export. Repeatable."

Slides = Annotated[
    list[str],
    Option(
        "--slides", metavar="SRC", help="A slide, a folder, a gs:// or s3:// prefix, or a GDC manifest. Repeatable."
    ),
]
MapSlides = Annotated[
    list[str] | None,
    Option("--slides", metavar="SRC", help="The slides of imported features, to draw heat maps on. Repeatable."),
]
Labels = Annotated[list[str], Option("--labels", metavar="SHEET", help=f"With slide_id and label. {SHEETS}")]
Sheet = Annotated[list[str] | None, Option("--labels", metavar="SHEET", help=f"With slide_id and any mpp. {SHEETS}")]
Features = Annotated[
    str,
    Option("--features", metavar="SRC", help="A feature set, Parquet files, or a folder with a file for each slide."),
]
FeaturesEncoder = Annotated[
    str | None,
    Option("--features-encoder", metavar="NAME", help="The encoder that made --features, if the files do not say."),
]
PatchUm = Annotated[
    float | None,
    Option("--patch-um", metavar="UM", help="The side of a patch of --features in µm, if the files do not say."),
]
Target = Annotated[
    str | None,
    Option("--target", metavar="COLUMN", help="The label column whose model is meant, if there are several."),
]
Out = Annotated[
    str | None, Option("--out", metavar="DIR", help="A folder or bucket prefix for the results, under readable names.")
]
Store = Annotated[str, Option("--store", metavar="URI", help="The folder, or gs:// or s3:// prefix, for the outputs.")]
Project = Annotated[str | None, Option("--project", metavar="NAME", help="The project whose split to keep.")]
Preset = Annotated[str, Option("--preset", metavar="NAME", help="tcga-lung, camelyon16, or tiny for a smoke test.")]
Config = Annotated[Path | None, Option("--config", metavar="FILE.yaml", help="Settings that override the preset.")]
Pairs = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print tiles, cache hits, disk and hours, and store nothing.")]
