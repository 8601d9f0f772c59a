"""Example logs and their spec, from worlds whose truth is known."""

import csv
import io
from pathlib import Path

from undilute import output
from undilute.errors import UndiluteError
from undilute.lab.worlds import Columns, Search, Whales

SEED = 3
USERS = 30_000
SPEC = """\
name = "Weather answer"

[assignments]
table = "assignments.csv"
unit = "user_id"
variant = "variant"
time = "assigned_at"

[window]
start = 2026-02-01
end = 2026-02-15
history = "14d"

[events.searches]
table = "searches.csv"
time = "searched_at"
session = "session_id"

[events.orders]
table = "orders.csv"
time = "ordered_at"

[trigger]
events = "searches"
when = "weather_eligible"

[metrics.success_rate]
events = "searches"
per = "session"
mean = "max(clicked)"

[metrics.revenue]
events = "orders"
sum = "amount"
strata = "auto"
guardrail = "-7%"

[analysis]
primary = "success_rate"
"""


def as_csv(columns: Columns) -> str:
    text = io.StringIO()
    plain = (
        values.astype("datetime64[s]").astype(str) if values.dtype.kind == "M" else values
        for values in columns.values()
    )
    csv.writer(text, lineterminator="\n").writerows(
        [columns, *zip(*(values.tolist() for values in plain), strict=True)]
    )
    return text.getvalue()


def write(folder: Path) -> tuple[Path, dict[str, float]]:
    """The spec's path and the true effects."""
    search = Search(USERS, reach=0.135, effect=0.15).draw(SEED)
    shop = Whales(USERS, payers=0.9, spread=0.6).draw(SEED - 1)
    tables = search.tables | {"orders": shop.tables["orders"]}
    files = {f"{name}.csv": as_csv(columns) for name, columns in tables.items()} | {"experiment.toml": SPEC}
    write_files(folder, files)
    return folder / "experiment.toml", {"success_rate": search.truth["success_rate"], **shop.truth}


def write_files(folder: Path, files: dict[str, str]) -> None:
    """One that is already there must be the demo's own."""
    try:
        for name, content in files.items():
            if (folder / name).exists() and (folder / name).read_bytes() != content.encode():
                raise UndiluteError(
                    f"{folder / name} exists, and the demo overwrites nothing. Give it another folder."
                )
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UndiluteError(f"Cannot use the folder {folder}: {error.strerror}.") from None
    for name, content in files.items():
        if not (folder / name).exists():
            output.write(folder / name, content)
