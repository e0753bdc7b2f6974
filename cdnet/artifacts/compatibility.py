"""Whether stored features were made as a model's own were."""

from collections.abc import Callable

from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin


def check_origin(trained_on: Origin, given: Origin, warn: Callable[[str], None]) -> None:
    """Refuses another encoder or scale, and asks for what the model records and the features leave unstated."""
    if trained_on.maker and trained_on.maker == given.maker:
        return  # The digest covers the scale too.
    _check_encoder(trained_on, given, warn)
    _check_scale(trained_on, given, warn)


def _check_encoder(trained_on: Origin, given: Origin, warn: Callable[[str], None]) -> None:
    # CLAM names no encoder, but a file of its own layout that lacks a digest is not by one of cdnet's.
    is_by_clam = trained_on.maker and given.level0_px and not given.maker
    if is_by_clam or trained_on.is_by_another_encoder(given):
        raise Refusal(
            f"Another encoder than the model's made these features: {_name(given)}, and not {_name(trained_on)}. "
            "Give features of the model's encoder or, if the model holds that encoder, the slides themselves."
        )
    if not trained_on.encoder:
        warn("Nothing shows that one encoder made both these features and the model's. Check that it did.")
    elif not given.encoder:
        raise Refusal(
            f"The model reads features of {trained_on.encoder}, and these do not state their encoder. "
            "Name the one that made them with --features-encoder."
        )


def _check_scale(trained_on: Origin, given: Origin, warn: Callable[[str], None]) -> None:
    both = f"The model reads {trained_on.scale}, and these features are of {given.scale}."
    if trained_on.is_at_another_scale(given):
        raise Refusal(f"{both} Give features that were made at the model's scale.")
    if trained_on.patch_um:
        if not given.patch_um:
            raise Refusal(f"{both} Give their side on the glass with --patch-um.")
    elif trained_on.level0_px:
        if given.level0_px != trained_on.level0_px:
            raise Refusal(
                f"{both} Only their sides on the glass can show that they are alike. "
                "Give --patch-um to `cdnet evaluate`, and then to `cdnet predict`."
            )
    elif given.patch_um or given.level0_px:
        warn(f"These features are of {given.scale}, and the model does not record its own. Check that they agree.")


def _name(origin: Origin) -> str:
    if origin.maker:
        return f"cdnet's encoder {origin.maker[:8]}"
    return origin.encoder or "another tool's"
