"""Signs that the first release chose an output's tokenizer wrongly."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prep import storage
from prep.errors import UserError
from prep.filenames import RUN
from prep.loader.decoding import Decoder
from prep.loader.tokenizer import has_sentencepiece
from prep.output.manifest import Manifest, read_json
from prep.tokenizer.origin.files import is_sentencepiece, model_files
from prep.tokenizer.origin.folder import TOKENIZER_JSON
from prep.tokenizer.roles import why_implausible


def doubts_about_ids(output_uri: str, manifest: Manifest) -> Iterator[str]:
    """Wrong ids agree with the stored tokenizer that gave them, so comparing the two cannot find these."""
    settings, decoder = manifest.recipe.tokenizer, Decoder.of(output_uri, manifest)
    if settings.eos is None and settings.frame in ("eos", "both"):
        for end in manifest.tokenizer["after"]:
            token = decoder.name(end) or ""
            if fault := why_implausible("eos", token, end in decoder.special_ids):
                yield (
                    f"Documents end in {token!r}, {fault}. If that is not the tokenizer's end token, set "
                    "tokenizer.eos and run the job again with output.overwrite=true."
                )
    if not has_sentencepiece(manifest) and (model := _converted_model(output_uri)):
        yield (
            f"The ids came from a conversion of the SentencePiece model {model}, and may differ from "
            "SentencePiece's own. Run the job again with output.overwrite=true."
        )


def _converted_model(output_uri: str) -> Path | None:
    """Look in the folder that the job named, if this machine still has it."""
    with suppress(KeyError, TypeError, OSError, RuntimeError, UserError):
        folder = Path(read_json(storage.join(output_uri, RUN))["tokenizer"]["name"]).expanduser()
        if not (folder / TOKENIZER_JSON).exists():
            return next((path for path in model_files(folder) if is_sentencepiece(path.read_bytes())), None)
    return None
