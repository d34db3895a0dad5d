"""Multipart audio uploads. They are parsed after authentication, and never written to disk."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from starlette.formparsers import MultiPartException, MultiPartParser

from agent.audio.files import MemoryFile, parse_word

MAX_ANSWER_BYTES, MAX_ENROLMENT_BYTES = 10_000_000, 30_000_000
_MAX_FIELD_BYTES = 200
_MAX_FIELD_COUNT = 10


class _MemoryParser(MultiPartParser):
    spool_max_size = MAX_ENROLMENT_BYTES


@dataclass(frozen=True)
class AudioForm:
    fields: dict[str, str]
    files: list[tuple[str, MemoryFile]]  # Each with its word.


async def read_audio_form(
    request: Request, field_names: Collection[str], words: Sequence[str], file_counts: range
) -> AudioForm:
    """Raise HTTPException unless the number of files for each of `words` is in `file_counts`."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, "send multipart/form-data")
    parser = _MemoryParser(
        request.headers,
        request.stream(),
        max_files=len(words) * file_counts[-1] + 1,  # One more gets a more specific error below.
        max_fields=_MAX_FIELD_COUNT,
        max_part_size=_MAX_FIELD_BYTES,
    )
    try:
        parts = await parser.parse()
    except (MultiPartException, FormParserError) as error:
        raise HTTPException(422, f"body: {error}") from None
    form = AudioForm({}, [])
    for name, value in parts.multi_items():
        if isinstance(value, str):
            if name not in field_names or name in form.fields:
                raise HTTPException(
                    422, f"body.{name[:40]}: this text field is unknown or repeated"
                )
            form.fields[name] = value
            continue
        path = PurePosixPath(value.filename or "")
        word = name if name in words else parse_word(name) or parse_word(path.stem)
        if word is None or word not in words:
            raise HTTPException(422, f"body.{name[:40]}: the words are {', '.join(words)}")
        label = f"the file for the word {word!r}"
        form.files.append((word, MemoryFile(label, path.suffix, await value.read())))
    await parts.close()
    _check_file_counts(form, words, file_counts)
    return form


def _check_file_counts(form: AudioForm, words: Sequence[str], file_counts: range) -> None:
    minimum, maximum = file_counts[0], file_counts[-1]
    expected = "one audio file" if maximum == 1 else f"{minimum} to {maximum} audio files"
    file_words = [word for word, _ in form.files]
    for word in words:
        if (count := file_words.count(word)) not in file_counts:
            raise HTTPException(422, f"body.{word}: give {expected}, not {count}")
