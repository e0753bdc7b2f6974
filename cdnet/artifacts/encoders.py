"""What `--encoder` may name: a stored encoder's folder, a published model, or two joined by `+`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, TypedDict

from cdnet.artifacts.lineage import Lineage
from cdnet.config.encoders import DESCRIPTION_FILE, WEIGHTS_FILE, FrozenSpec, parse_frozen
from cdnet.config.known_encoders import KNOWN, short_name
from cdnet.config.layout import PatchLayout
from cdnet.errors import Refusal
from cdnet.geometry import IMAGE_PX
from cdnet.graph.run import Run
from cdnet.store.backends import storage_at
from cdnet.store.fingerprints import may_be_remembered
from cdnet.store.keys import digest, file_digest, remembered_digest
from cdnet.store.outputs import Output
from cdnet.store.uris import absolute, is_bucket, is_file, is_folder, join, local_path, local_paths

VERSION = 2
FILES = (DESCRIPTION_FILE, WEIGHTS_FILE)


@dataclass(frozen=True)
class StoredEncoder:
    uri: str
    content: str

    @classmethod
    def at(cls, uri: str) -> Self:
        try:
            return cls(uri, digest([_digest_of(path) for path in local_paths([join(uri, name) for name in FILES])]))
        except OSError as error:
            raise Refusal(f"Cannot read {Path(error.filename).name} of the encoder {uri}: {error.strerror}.") from None

    @classmethod
    def of(cls, output: Output) -> Self:
        """Takes the digest from the manifest, so that no file is read."""
        return cls(output.uri(), digest([output.manifest.digests[name] for name in FILES]))


class EncoderList(TypedDict):
    """The output of each stage that provides encoders."""

    encoder: str
    """The first encoder's URI."""
    encoders: list[dict[str, str]]
    """The fields of each `StoredEncoder`."""
    warnings: list[str]


def register(run: Run, stored: Sequence[StoredEncoder], quiet: bool = False) -> EncoderList:
    """Records whom the encoders learnt from, for a later run that is given only their weights or features.

    Unless it is `quiet`, it warns of each encoder whose pre-training did not learn.
    """
    lineages = [Lineage.at(encoder.uri) for encoder in stored]
    for encoder, learnt in zip(stored, lineages, strict=True):
        learnt.remember(run, encoder.content)
    unlearnt = Lineage.union(lineages).unlearnt
    if not quiet:
        for text in unlearnt:
            run.warn(text)
    listed = [asdict(encoder) for encoder in stored]
    return EncoderList(encoder=stored[0].uri, encoders=listed, warnings=[*unlearnt, *run.plan.warnings])


def row_name(parts: Sequence[str], trained: Mapping[str, str]) -> str:
    """Returns one of `Plan.encoder_rows` as `--encoder` names it. `trained` has each pre-trained part's URI."""
    return "+".join(trained.get(part, part) for part in parts)


def described(uri: str) -> list[dict[str, Any]]:
    """Returns the description of each network in an encoder's folder, without importing torch."""
    return json.loads(local_path(join(uri, DESCRIPTION_FILE)).read_bytes())["parts"]


def parts(name: str) -> list[str]:
    """Returns the two names of a fusion, or else just the name."""
    if "+" not in name or _is_folder(name):
        return [name]
    pluses = [index for index, character in enumerate(name) if character == "+"]
    # A folder is looked for first, since its path may hold both an @ and a +.
    cuts = [cut for cut in pluses if _is_folder(name[:cut])] or [cut for cut in pluses if _is_published(name[:cut])]
    return [name[: cuts[0]], name[cuts[0] + 1 :]] if cuts else [name]


def check(name: str) -> str:
    """Returns the name with its folders made absolute. It refuses what cannot be an encoder."""
    checked = []
    for part in parts(name):
        if _is_folder(part):
            checked.append(absolute(part))
        elif is_bucket(part) or ("@" not in part and _looks_like_a_path(part)):
            raise Refusal(
                f"{part} is not an encoder: there is no {DESCRIPTION_FILE} in it. Give a run's `encoder` or `model`. "
                "A published model's folder is written NAME:FOLDER, as in 'uni:/models/UNI', or "
                "local-dir:FOLDER@SCALE."
            )
        else:
            parse_frozen(part)
            checked.append(part)
    return "+".join(checked)


def find(run: Run, name: str) -> StoredEncoder | None:
    """Returns the encoder, unless it has yet to be fetched or joined."""
    if _is_folder(name):
        return StoredEncoder.at(name)
    halves = [find(run, part) for part in parts(name)] if len(parts(name)) > 1 else []
    output = run.store.find("encoder", _key(name, halves))
    return StoredEncoder.of(output) if output else None


def obtain(run: Run, name: str) -> StoredEncoder:
    """Fetches or joins the encoder. A published model is stored once, so a later change at its source has no effect."""
    if _is_folder(name):
        return StoredEncoder.at(name)
    halves = [obtain(run, part) for part in parts(name)] if len(parts(name)) > 1 else []

    def write(folder: Path) -> None:
        from cdnet.models.encoder import frozen_encoder, fuse
        from cdnet.models.folder import load_encoder, save_encoder

        if halves:
            save_encoder(fuse(*(load_encoder(local_path(half.uri)) for half in halves)), folder)
            lineage(run, name).save(folder)
        else:
            run.note(f"Fetching {name}.")
            spec = parse_frozen(name)
            _warn_of_a_lookalike(run, spec)
            save_encoder(frozen_encoder(spec), folder)

    return StoredEncoder.of(run.store.ensure("encoder", _key(name, halves), write)[0])


def layouts(name: str) -> list[PatchLayout]:
    """Returns the layout of each of the encoder's networks. Nothing is fetched or joined."""
    found = []
    for part in parts(name):
        if not _is_folder(part):
            spec = parse_frozen(part)
            input_px = spec.known.input_px if spec.known else IMAGE_PX
            found.append(PatchLayout(spec.mpp, input_px=input_px, direct=True, pyramid=spec.pyramid))
            continue
        try:
            found += map(PatchLayout.of, described(part))
        except (ValueError, LookupError, TypeError) as error:
            raise Refusal(f"The {DESCRIPTION_FILE} of the encoder {part} is damaged: {error!r}") from None
    return found


def lineage(run: Run, name: str) -> Lineage:
    """Returns whom the encoder has learnt from. Nothing is fetched or joined."""
    return Lineage.union(
        Lineage.of_encoder(run, part, StoredEncoder.at(part).content) if _is_folder(part) else Lineage(complete=False)
        for part in parts(name)
    )


def published_key(model: str) -> str:
    """Returns a published model's key. If the model is a folder, the key changes with its files."""
    return _key(f"{model}@5x", [])


def _key(name: str, halves: Sequence[StoredEncoder | None]) -> str:
    if halves:
        return digest(VERSION, [half and half.content for half in halves])
    spec = parse_frozen(name)
    files = sorted(spec.folder.glob("*.*")) if spec.folder else []
    fields = {field: value for field, value in asdict(spec).items() if value}  # An unused option changes no key.
    return digest(VERSION, fields, [_digest_of(file) for file in files if file.is_file()])


def _digest_of(file: Path) -> str:
    """A run looks an encoder up several times, and its weights may take seconds to hash."""
    info = storage_at(str(file)).stat()
    return remembered_digest(file) if info and may_be_remembered([info]) else file_digest(file)


def _warn_of_a_lookalike(run: Run, spec: FrozenSpec) -> None:
    """A folder's name does not prove what it holds, so a likeness to a known encoder's name gets only a warning."""
    if not spec.folder or spec.known:
        return
    for name, known in KNOWN.items():
        if short_name(spec.folder.name) == name or spec.folder.name == known.repository.partition("/")[2]:
            run.warn(
                f"{spec.folder} is loaded as its own files describe it. If it is a copy of {known.repository}, write "
                f"'{name}:{spec.folder}' to be sure of that model's pooling, normalisation and precision."
            )


def _is_published(name: str) -> bool:
    """Returns whether the text is the whole of a published model's name."""
    head, colon, folder = name.partition(":")
    if short_name(head) and (not colon or is_folder(folder)):
        return True
    return "@" in name


def _is_folder(name: str) -> bool:
    return len(name) < 4096 and is_file(join(name, DESCRIPTION_FILE))


def _looks_like_a_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or ("/" in name and local_path(name).exists())
