"""The keys of packs, which hold a training slide's decoded tiles, and of the encoder that is trained on them."""

from collections.abc import Sequence

from cdnet.artifacts import encoders
from cdnet.config.pretrain import PretrainSettings
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.store.keys import digest
from cdnet.store.outputs import Output

VERSION = 1
PRETRAIN_VERSION = 1
FILE = "pack.parquet"


def training_slides(slides: Sequence[TiledSlide]) -> list[TiledSlide]:
    return [tiled for tiled in slides if tiled.slide.pretrains]


def n_tiles(settings: PretrainSettings, tiled: TiledSlide) -> int:
    """Returns how many of the slide's tiles its pack holds."""
    return min(tiled.n_tiles, settings.tiles_per_slide or tiled.n_tiles)


def key(settings: PretrainSettings, tiled: TiledSlide) -> str:
    return digest(VERSION, tiled.identity, n_tiles(settings, tiled), settings.pack_quality)


def encoder_key(settings: PretrainSettings, slides: Sequence[TiledSlide]) -> str:
    """Returns the key of the encoder that is trained on these slides' packs. The packs need not exist."""
    warm_start = [encoders.published_key(settings.warm_start)] if settings.warm_start else []
    pack_keys = sorted(key(settings, tiled) for tiled in slides)
    return digest(PRETRAIN_VERSION, pack_keys, settings.recipe(), *warm_start)


def trained_encoders(run: Run, usable: Sequence[TiledSlide]) -> dict[str, Output | None]:
    """Looks up each encoder that the run would pre-train, by its name. None is for one that is not stored yet."""
    slides = training_slides(usable)
    return {
        name: run.store.find("encoder", encoder_key(settings, slides))
        for name, settings in run.plan.pretrainings.items()
    }
