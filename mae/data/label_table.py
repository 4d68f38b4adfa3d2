"""Labels in a CSV file, as people save one."""

import csv
import io
import itertools
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from mae.errors import UserError, require

USUAL_FIELDS = ("label", "cls", "class", "class_name", "category", "target")


class NoLabels(UserError):
    """The table holds no labels for these images."""


def table_labels(path: Path, folder: str, keys: list[str], field: str | None) -> list[str | None]:
    """Each key's label. Rows that name no file are headings, notes or blanks."""
    rows, sample_of = _read_table(path), _Lookup(keys)
    # Numbers in another column may happen to be files' stems, but only the files' own column names them all.
    columns = list(itertools.zip_longest(*rows, fillvalue=""))
    samples_by_column = [list(map(sample_of, column)) for column in columns]
    file_column = max(range(len(columns)), key=lambda number: len(set(samples_by_column[number]) - {None}), default=0)
    samples = samples_by_column[file_column] if columns else []
    # One table may list several folders, such as train/ and val/, whose files share names.
    is_here = [f"/{folder}/" in "/" + cell.replace("\\", "/") for cell in columns[file_column]] if columns else []
    is_listed = [sample is not None for sample in samples]
    if any(is_here):
        samples = [sample if here else None for sample, here in zip(samples, is_here, strict=True)]
    first = is_listed.index(True) if any(is_listed) else None
    if first is None:
        raise NoLabels(f"No column of {path} names the images.")

    wanted = [field.lower()] if field else USUAL_FIELDS
    others = [column for number, column in enumerate(columns) if number != file_column and any(column[first:])]
    named = [column for name in wanted for column in others if name in map(str.lower, column[:first])]
    if not named and (field or len(others) != 1 or path.name == "metadata.csv"):
        raise NoLabels(f"Set data.label_field to the heading of the labels' column in {path}.")

    labels: list[str | None] = [None] * len(keys)
    for number, (sample, label) in enumerate(zip(samples, map(label_text, (named or others)[0]), strict=True), 1):
        if sample is not None and label:
            earlier, labels[sample] = labels[sample], label
            require(earlier in (None, label), f"{path}, row {number}: {keys[sample]} is both {earlier} and {label}.")
    return labels


def label_text(value: object) -> str | None:
    """Spreadsheets and data frames write 3 as 3.0, and data sets mark a missing label with -1."""
    text = "" if value is None else normalize("NFC", str(value).strip())
    if text.endswith(".0") and text[:-2].lstrip("-").isdecimal():
        text = text[:-2]
    return None if text in ("", "-1") else text


def _read_table(path: Path) -> list[list[str]]:
    try:
        text = path.read_text("utf-8-sig")
        delimiter = max(",;\t|", key=lambda mark: sum(mark in line for line in text.splitlines()[:100]))
        return [
            [cell.strip() for cell in row]
            for row in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        ]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} cannot be read: {error}. Save it as CSV in UTF-8.") from None


class _Lookup:
    """Finds a sample by any ending of its path, with or without the extension, where only one has it."""

    def __init__(self, keys: list[str]) -> None:
        self._samples: dict[str, int | None] = {}
        for sample, key in enumerate(keys):
            path = PurePosixPath(normalize("NFC", key))
            for ending in {str(path), str(path.with_suffix("")), path.name, path.stem}:
                self._samples[ending] = None if ending in self._samples else sample
        self._samples |= {normalize("NFC", key): sample for sample, key in enumerate(keys)}

    def __call__(self, cell: str) -> int | None:
        ending = normalize("NFC", cell).replace("\\", "/")
        while ending not in self._samples and "/" in ending:
            ending = ending.partition("/")[2]
        return self._samples.get(ending)
