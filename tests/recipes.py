"""The files that the recipes name. Treatment raises each order by a fifth, and changes nothing else."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

START, USERS, LIFT = pd.Timestamp("2026-03-02"), 4_000, 0.2


def moments(rng, rows, first, days):
    return START + pd.to_timedelta(rng.integers(first * 86_400, (first + days) * 86_400, rows), "s")


def users_of(rng, first_id, shares):
    """`shares` gives treatment's, from each user's moment of entry."""
    users = pd.DataFrame({"user_id": np.arange(USERS) + first_id, "assigned_at": moments(rng, USERS, 0, 6)})
    treated = rng.random(USERS) < shares(users["assigned_at"])
    return users.assign(variant=np.where(treated, "treatment", "control"))


def rows_of(rng, users, each):
    rows = users.sample(each * len(users), replace=True, random_state=rng)
    return rows.assign(at=moments(rng, len(rows), -14, 28))


def write(folder):
    rng = np.random.default_rng(1)
    even = users_of(rng, 1, lambda entered: 0.5)
    ramp = users_of(rng, 10_001, lambda entered: np.where(entered < "2026-03-05", 0.1, 0.5))
    holdout = users_of(rng, 20_001, lambda entered: 0.95).assign(assigned_at=START)
    orders = rows_of(rng, pd.concat([even, ramp, holdout]), 6)
    lifted = (orders["variant"] == "treatment") & (orders["at"] >= orders["assigned_at"])
    orders["amount"] = (rng.gamma(9, 4, len(orders)) * (1 + LIFT * lifted)).round(2)
    pages = rows_of(rng, even, 20)
    pages["page"] = rng.choice(["home", "product", "cart"], len(pages))
    pages["latency_ms"] = rng.lognormal(5, 0.4, len(pages)).round(1)
    banners = even[even["variant"] == "treatment"].sample(frac=0.4, random_state=rng)
    viewed = even.assign(experiment_id="checkout", variation_id=(even["variant"] == "treatment").astype(int))
    tables = {
        "assignments": even,
        "ramp": ramp,
        "holdout": holdout[["user_id"]].assign(
            group=np.where(holdout["variant"] == "control", "holdout", "launched")
        ),
        "orders": orders[["user_id", "at", "amount"]],
        "pages": pages[["user_id", "at", "page", "latency_ms"]],
        "banners": banners[["user_id"]].assign(at=banners["assigned_at"]),
        "experiment_viewed": pd.concat([viewed, viewed.assign(experiment_id="logo", variation_id=0)]).rename(
            columns={"assigned_at": "timestamp"}
        ),
    }
    for name in ("shop", "ga4", "segment"):
        (folder / name).mkdir()
    for name, table in tables.items():
        table.to_csv(folder / "shop" / f"{name}.csv", index=False)
    own = orders[orders["user_id"] <= USERS]
    pq.write_table(pa.Table.from_pylist([*ga4(even, own)]), folder / "ga4" / "events_000.parquet")
    (folder / "segment" / "0.jsonl").write_text("\n".join(map(json.dumps, segment(even, own))))


def ga4(users, orders):
    def event(name, row, at, params, revenue=None):
        listed = [
            {"key": key, "value": {"string_value": value, "int_value": 1}} for key, value in params.items()
        ]
        who = {"user_pseudo_id": f"{row.user_id}.1770000000", "event_timestamp": at.value // 1_000}
        return who | {"event_name": name, "event_params": listed, "ecommerce": {"purchase_revenue": revenue}}

    for row in users.itertuples():
        for variant in (f"shop-checkout-{int(row.variant == 'treatment')}", "shop-logo-0"):
            yield event(
                "experience_impression", row, row.assigned_at, {"page": "/", "exp_variant_string": variant}
            )
    for row in orders.itertuples():
        yield event("purchase", row, row.at, {"currency": "EUR"}, row.amount)


def segment(users, orders):
    def call(name, row, at, number, **properties):
        who = {"anonymousId": f"a{row.user_id}", "messageId": f"{name[0]}{number}", "type": "track"}
        return who | {"event": name, "timestamp": f"{at:%Y-%m-%dT%H:%M:%S}.000Z", "properties": properties}

    for number, row in enumerate(users.itertuples()):
        yield call(
            "Experiment Viewed",
            row,
            row.assigned_at,
            number,
            experiment_name="checkout",
            variation_name=row.variant,
        )
    for number, row in enumerate(orders.itertuples()):
        yield from [call("Order Completed", row, row.at, number, total=row.amount)] * (
            2 if number % 50 == 0 else 1
        )
