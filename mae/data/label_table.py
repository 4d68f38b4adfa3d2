"""Labels in a CSV file, as people save one."""

import csv
import io
import itertools
import re
from pathlib import Path
from unicodedata import normalize

from mae.errors import UserError, require

USUAL_FIELDS = ("label", "cls", "class", "class_name", "category", "target")
_FILE_HEADING = re.compile("file|path|image", re.IGNORECASE)


class NoLabels(UserError):
    """The table holds no labels for these images."""


def table_labels(path: Path, root: Path, keys: list[str], field: str | None) -> list[str | None]:
    """Each key's label. Rows that name no file are headings, notes or blanks."""
    sample_of, columns = _Lookup(root, keys), list(itertools.zip_longest(*_read_table(path), fillvalue=""))
    found = [list(map(sample_of, column)) for column in columns]
    evidence = list(map(_evidence, columns, found))
    if not any(count for count, *_ in evidence):
        raise NoLabels(f"No column of {path} names the images.")
    file_column = evidence.index(best := max(evidence))
    samples = found[file_column]
    require(
        all(theirs == samples for theirs, strength in zip(found, evidence, strict=True) if strength == best),
        f"Several columns of {path} could name the images. Head the right one `file`.",
    )
    first = next(number for number, sample in enumerate(samples) if sample is not None)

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


def _evidence(column: tuple[str, ...], samples: list[int | None]) -> tuple[int, bool, bool]:
    """That a column names the files. An index may happen to be numbered files' stems, so paths and headings count."""
    cells = [cell for cell, sample in zip(column, samples, strict=True) if sample is not None]
    return len(set(samples) - {None}), not all(map(str.isdecimal, cells)), bool(_FILE_HEADING.search(column[0]))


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
    """Finds a sample by its name or stem, and by as many of its folders as a cell gives."""

    def __init__(self, root: Path, keys: list[str]) -> None:
        # Whole keys begin with a slash here. An ending that fits several samples gives None.
        self._samples: dict[str, int | None] = {}
        for sample, key in enumerate(keys):
            *folders, name = ["", *normalize("NFC", key).split("/")]
            for depth, spelling in itertools.product(
                {0, *range(2, len(folders) + 1)}, {name, name.rpartition(".")[0] or name}
            ):
                ending = "/".join([*folders[depth:], spelling])
                self._samples[ending] = None if ending in self._samples else sample
        # One table may list both train/ and val/, whose files share names.
        self._siblings = {path.name for path in root.parent.glob("*/")} - {root.name}

    def __call__(self, cell: str) -> int | None:
        parts = normalize("NFC", cell).replace("\\", "/").split("/")
        for start in range(len(parts)):
            if (ending := "/".join(["", *parts[start:]])) in self._samples:
                return None if start and parts[start - 1] in self._siblings else self._samples[ending]
        return self._samples.get("/".join(parts))
