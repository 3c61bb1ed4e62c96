"""Tells the user how each column is used, and what in a file looks wrong."""

from collections.abc import Sequence

from lightning_rec.data.encoded.records import Contents
from lightning_rec.data.encoding import Encoding
from lightning_rec.data.options import Dialect, Roles


def describe(encoding: Encoding, contents: Contents, dialect: Dialect, given: Roles) -> list[str]:
    """``given`` has the roles that the user named. The others were assumed, now or when the model was trained."""
    lines = [f"label: {name} ({yes!r} is 1, {no!r} is 0)" for name, (no, yes) in encoding.labels.items()]
    both = [name for name in encoding.numeric if name in encoding.categorical]
    tables = {
        name: f"{name} ({contents.distinct[name]:,} values, a table of {rows:,})"
        for name, rows in encoding.table_rows.items()
    }
    groups: dict[str, Sequence[str | None]] = {
        "numeric": [name for name in encoding.numeric if name in given.numeric],
        "numeric, as they hold real numbers": [n for n in encoding.numeric if n not in (*given.numeric, *both)],
        "categorical": [tables[name] for name in encoding.categorical if name not in both],
        "categorical and numeric, as the size of their whole numbers tells of the label": [
            tables[name] for name in both if name not in encoding.counts
        ],
        "numeric and categorical, as they look like counts": [tables[name] for name in encoding.counts],
        "multi_valued": [tables[name] for name in encoding.multi_valued],
        "weight": [given.weight],
        "time": [given.time],
        "group": [given.group],
        "left out": [name for name in encoding.left_out if name not in given.beside],
        "read with": [f"{name}={value!r}" for name, value in dialect.given().items() if isinstance(value, str)],
        "skipped": [
            f"{count:,} {kind}"
            for kind, count in {"rows above the header": contents.title_rows, "empty rows": contents.blank_rows}.items()
            if count
        ],
    }
    return lines + [f"{role}: {', '.join(filter(None, names))}" for role, names in groups.items() if any(names)]


def doubts(encoding: Encoding, contents: Contents, given: Roles, training: bool) -> list[str]:
    """What would otherwise make a worse model, or other scores, without a word."""
    found = []
    for name in encoding.table_rows:
        if name in given.categorical:
            continue
        if name in contents.rounded:
            found.append(
                f"Column {name!r} has ids that a spreadsheet or a float column has rounded, such as 1.23457E+18, so "
                "several may have become one, and none matches its exact spelling. Save the ids as text or integers, "
                "or name the column in --data.categorical to accept them."
            )
        if name in contents.fractions and name not in encoding.numeric:
            but = f", but also {contents.texts[name]!r}" if name in contents.texts else ""
            found.append(
                f"Column {name!r} is hashed as ids, though it holds real numbers such as {contents.fractions[name]!r}"
                f"{but}. Name it in --data.numeric, with plain numbers in its cells, or in --data.categorical if "
                "they are ids."
            )
    if training:
        known = {*encoding.labels, *encoding.numeric, *encoding.table_rows, *given.named}
        for name, what in contents.unfit.items():
            if name not in known:
                found.append(
                    f"Column {name!r} is left out, since it holds {what} and not ids. Give its parts columns of their "
                    "own, or name it in --data.ignored."
                )
        if new := sorted(set(contents.columns) - known - {*encoding.left_out, *contents.unfit}):
            found.append(
                f"The columns {new} are not used, since the model was made without them. To use them, train a new "
                "model on files that all have them. Otherwise name them in --data.ignored."
            )
    return found
