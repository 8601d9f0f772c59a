"""The public data sets and the ranked lists that the interleaving study reads."""

from pathlib import Path

from undilute.engines.base import Engine, Row
from undilute.engines.sql import Stage, select
from undilute.errors import UndiluteError
from undilute.sources import locations
from undilute.sources.opening import with_roles
from undilute.spec.models import Source

# Each table's file names and columns: in the R and Python packages, and in Dunnhumby's own download.
_JOURNEY = {
    "sales": (
        ("transactions", "transaction_data"),
        {
            "who": ("household_id", "household_key"),
            "store": ("store_id",),
            "product": ("product_id",),
            "week": ("week", "week_no"),
        },
    ),
    "products": (
        ("products", "product"),
        {"product": ("product_id",), "item": ("product_type", "sub_commodity_desc")},
    ),
    "mailers": (
        ("promotions", "causal_data"),
        {
            "product": ("product_id",),
            "store": ("store_id",),
            "week": ("week", "week_no"),
            "mailer": ("mailer_location", "mailer"),
        },
    ),
}
_JOURNEY_COUNTS = """
WITH bought AS (SELECT DISTINCT who, item, week FROM _sales JOIN _products USING (product)
  WHERE item IS NOT NULL),
users AS (SELECT who FROM bought GROUP BY who HAVING COUNT(DISTINCT week) >= 10),
items AS (SELECT item FROM bought GROUP BY item HAVING COUNT(DISTINCT week) >= 10),
visits AS (SELECT DISTINCT who, store, week FROM _sales JOIN users USING (who)),
mailed AS (SELECT DISTINCT item, store, week FROM _mailers JOIN _products USING (product)
  WHERE mailer::VARCHAR <> '0'),
treated AS (SELECT DISTINCT who, item, week, 1 AS z FROM visits JOIN mailed USING (store, week)),
counts AS (
  SELECT who, item, COUNT(z) AS treated, COUNT(z + y) AS treated_buys, COUNT(y) AS buys
  FROM treated FULL JOIN (SELECT *, 1 AS y FROM bought) USING (who, item, week) GROUP BY who, item
)
SELECT who::VARCHAR, item::VARCHAR, weeks, treated, treated_buys, buys
FROM counts JOIN items USING (item)
JOIN (SELECT who, COUNT(DISTINCT week) AS weeks FROM visits GROUP BY who) USING (who)
"""


def journey(engine: Engine, folder: Path) -> list[Row]:
    """By household and item: weeks seen, weeks mailed, weeks mailed and bought, and weeks bought."""
    available = {
        Path(path).name.partition(".")[0].lower(): path for path in locations.find(str(folder), Path())
    }
    stages = []
    for stage, (names, columns) in _JOURNEY.items():
        path = next((available[name] for name in names if name in available), None)
        if path is None:
            raise UndiluteError(
                f"{folder} has no file named {' or '.join(names)}, so it is not Complete Journey."
            )
        table = engine.open(Source(table=path), list(columns["product"]))
        found = {ours: next(filter(table.lookup, theirs), theirs[0]) for ours, theirs in columns.items()}
        listed = {ours: engine.dialect.quote(table.find(name)) for ours, name in found.items()}
        stages.append(Stage(f"_{stage}", "", select(listed, table.sql)))
    return engine.fetch(f"SELECT * FROM ({_JOURNEY_COUNTS})", *stages)


def ratings(engine: Engine, path: Path) -> list[Row]:
    """MovieLens's user, item and rating."""
    delimiter = ", delim = '::'" if path.suffix == ".dat" else ""
    scan = f"read_csv({engine.dialect.literal(str(path))}{delimiter})"
    return engine.fetch(f"SELECT #1, #2, CAST(#3 AS DOUBLE) FROM {scan}")


def ranked_lists(engine: Engine, source: Source) -> list[Row]:
    """Each distinct ranker, unit and item, as text."""
    names, dialect = ["ranker", "unit", "item"], engine.dialect
    table = with_roles(engine, engine.open(source, names), source, dict.fromkeys(names, "label"), [])
    columns = (dialect.as_text(dialect.quote(one), table.columns[one]) for one in map(table.find, names))
    return engine.fetch(f"SELECT DISTINCT {', '.join(columns)} FROM {table.sql} ORDER BY ALL")
