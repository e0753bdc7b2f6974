"""Checks that stored features were made in the same way as a model's training features."""

from collections.abc import Callable

from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin


def check_origin(trained_on: Origin, given: Origin, warn: Callable[[str], None]) -> None:
    """Refuses features of another encoder or scale, and features that omit something that the model records."""
    if not (trained_on.maker and trained_on.maker == given.maker):
        _check_encoder(trained_on, given, warn)
    _check_scale(trained_on, given, warn)


def _check_encoder(trained_on: Origin, given: Origin, warn: Callable[[str], None]) -> None:
    # CLAM's files name no encoder. One that lacks cdnet's digest cannot come from a cdnet encoder.
    is_by_clam = trained_on.maker and given.level0_px and not given.maker
    if is_by_clam or trained_on.is_by_another_encoder(given):
        raise Refusal(
            f"Another encoder made these features: {_name(given)}, and not {_name(trained_on)}, which the model needs. "
            "Give features from the model's encoder, or give --slides if the model contains that encoder."
        )
    if trained_on.maker:
        warn("These features do not name their encoder, so cdnet cannot check that it is the model's.")
    elif not trained_on.encoder:
        warn("The model does not record its encoder. Check that these features come from the one it was trained with.")
    elif not given.encoder:
        raise Refusal(
            f"The model needs features from {trained_on.encoder}, and these features do not name their encoder. "
            "Name the one that made them with --features-encoder."
        )


def _check_scale(trained_on: Origin, given: Origin, warn: Callable[[str], None]) -> None:
    mismatch = f"The model was trained on {trained_on.scale}, and these features are from {given.scale}."
    if trained_on.is_at_another_scale(given):
        raise Refusal(f"{mismatch} Give features that were made at the model's scale.")
    if trained_on.patch_um:
        if not given.patch_um and trained_on.maker and not given.maker:  # Nothing about these features is known.
            warn(f"{mismatch} Check that they match, or give --patch-um.")
        elif not given.patch_um:
            raise Refusal(f"{mismatch} Give the width of their patches in µm with --patch-um.")
    elif trained_on.level0_px:
        if given.level0_px != trained_on.level0_px:
            raise Refusal(
                f"{mismatch} Pixel sizes depend on the scanner, so cdnet needs each patch width in µm. "
                "Give --patch-um to `cdnet evaluate`, and then to `cdnet predict`."
            )
    elif given.patch_um or given.level0_px:
        warn(f"These features are from {given.scale}. The model does not record its patch size: check that they match.")


def _name(origin: Origin) -> str:
    if origin.maker:
        return f"cdnet's encoder {origin.maker[:8]}"
    return origin.encoder or "another tool's"
