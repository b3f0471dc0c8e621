"""CSV and other delimited text."""

import csv
import itertools
import re
from pathlib import Path

from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext, check_memory
from offline_agents.datasets.readers.roles import infer_role, normalise_name
from offline_agents.datasets.readers.tables import read_frame
from offline_agents.errors import InputError

SEPARATORS, SNIFF_LINE_COUNT = ",;\t| ", 200


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt")


def read(context: ReaderContext) -> DatasetArgs:
    import pandas as pd

    check_memory(context.path.stat().st_size / 2)
    try:
        with context.path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(itertools.islice(file, SNIFF_LINE_COUNT))
        header, separator, names = _find_header(context, lines)
        options = {"sep": separator, "skiprows": header + 1, "skip_blank_lines": False}
        decimal_mark = _detect_decimal_mark(lines[header + 1 :], separator)
        options |= {"decimal": decimal_mark, "skipinitialspace": True}
        options |= {"encoding": "utf-8-sig", "low_memory": False, "index_col": False}
        frame = pd.read_csv(context.path, names=range(len(names) + 1), **options)
    except UnicodeDecodeError:
        raise InputError("The file is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"{str(error).strip().rpartition(': ')[2]}. Fix that line.") from None
    if (has_extra_cell := frame.pop(len(names)).notna()).any():
        line_number = has_extra_cell.argmax() + header + 2
        raise InputError(f"Line {line_number} has more cells than the header. Fix that line.")
    frame.columns = [name.strip() or f"unnamed {index}" for index, name in enumerate(names)]
    return read_frame(context, frame, "line", header + 2)


def _find_header(context: ReaderContext, lines: list[str]) -> tuple[int, str, list[str]]:
    """Returns the index, separator and names of the first line that names rewards and actions.

    A title may precede that line.
    """
    custom_roles = {
        normalise_name(name): role
        for role, names in context.columns.items()
        for name in ([names] if isinstance(names, str) else names or ())
    }
    for (index, line), separator in itertools.product(enumerate(lines), SEPARATORS):
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        roles = {custom_roles.get(normalise_name(name)) or infer_role(name) for name in names}
        if {"rewards", "actions"} <= roles and (
            separator != " " or not re.search("[,;\t|]", "".join(lines[index:]))
        ):
            return index, separator, names
    raise InputError(
        "No line is a header with columns for the actions and the rewards. Add one, or name them "
        "with columns={'actions': NAME, 'rewards': NAME}."
    )


def _detect_decimal_mark(lines: list[str], separator: str) -> str:
    cells = [cell.strip() for row in csv.reader(lines, delimiter=separator) for cell in row]
    commas, points = (
        [x for x in cells if re.fullmatch(rf"[-+]?\d*{mark}\d+([eE][-+]?\d+)?", x)]
        for mark in (",", r"\.")
    )
    if commas and not points and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", x) for x in commas):
        raise InputError(
            f"The comma in {commas[0]} may mark decimals or thousands. "
            "Save numbers with a decimal point and no thousands separator."
        )
    return "," if len(commas) > len(points) else "."
