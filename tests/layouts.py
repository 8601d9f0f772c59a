"""Experiments as teams really export them. Each writes its files, and says what a right reading finds."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

START = pd.Timestamp("2026-03-02")


@dataclass
class Truth:
    files: list[str]
    units: dict[str, int]  # control first
    means: dict[str, float]  # control's, of each metric that must be there, by a word of its name
    absent: list[str] = field(default_factory=list)  # words that no metric's name may hold
    control: str | None = None  # if it has to be named


def sizes(arms, *order):
    return {str(name): int((np.asarray(arms) == name).sum()) for name in order}


def moments(rng, rows, first, days):
    return START + pd.to_timedelta(rng.integers(first * 86_400, (first + days) * 86_400, rows), "s")


def game_gates(rng, n=6_000):
    table = pd.DataFrame({
        "userid": rng.choice(10**7, n, replace=False),
        "version": rng.choice(["gate_30", "gate_40"], n),
        "sum_gamerounds": rng.geometric(0.03, n),
        "retention_1": rng.random(n) < 0.45,
        "retention_7": rng.random(n) < 0.19,
    })  # fmt: skip
    table.to_csv("cats.csv", index=False)
    control = table[table["version"] == "gate_30"]
    means = {name: control[name].mean() for name in ("sum_gamerounds", "retention_1", "retention_7")}
    return Truth(["cats.csv"], sizes(table["version"], "gate_30", "gate_40"), means, ["userid"], "gate_30")


def ad_survey(rng, n=5_000):
    table = pd.DataFrame({
        "auction_id": [f"{one:032x}" for one in rng.integers(2**60, size=n)],
        "experiment": rng.choice(["control", "exposed"], n),
        "date": moments(rng, n, 0, 8).date,
        "hour": rng.integers(0, 24, n),
        "platform_os": rng.choice([5, 6], n, p=[0.06, 0.94]),
        "browser": rng.choice(["Chrome", "Safari", "Facebook"], n),
        "yes": (rng.random(n) < 0.07).astype(int),
    })  # fmt: skip
    table.to_csv("ads.csv", index=False)
    means = {"yes": table["yes"][table["experiment"] == "control"].mean()}
    return Truth(["ads.csv"], sizes(table["experiment"], "control", "exposed"), means, ["hour", "platform"])


def many_flags(rng, n=8_000):
    table = pd.DataFrame({f"f{i}": rng.normal(size=n).round(3) for i in range(3)})
    table = table.assign(is_mobile=rng.integers(0, 2, n), exposure=(rng.random(n) < 0.03).astype(int))
    table = table.assign(treatment=rng.integers(0, 2, n), conversion=(rng.random(n) < 0.04).astype(int))
    table.assign(visit=(rng.random(n) < 0.2).astype(int)).to_parquet("uplift.parquet")
    means = {"conversion": table["conversion"][table["treatment"] == 0].mean()}
    return Truth(["uplift.parquet"], sizes(table["treatment"], 0, 1), means, ["treatment"])


def saved_with_its_index(rng, n=5_000):
    table = pd.DataFrame({
        "user id": np.arange(n) + 10**6,
        "test group": rng.choice(["ad", "psa"], n),
        "converted": rng.random(n) < 0.05,
        "total ads": rng.geometric(0.04, n),
        "most ads day": rng.choice(["Monday", "Friday", "Sunday"], n),
    })  # fmt: skip
    table.to_csv("marketing.csv")
    means = {"converted": table["converted"][table["test group"] == "psa"].mean()}
    return Truth(["marketing.csv"], sizes(table["test group"], "psa", "ad"), means, ["column", "user"], "psa")


def a_file_for_each_arm(rng, days=60):
    tables = {}
    for name in ("control_group", "test_group"):
        tables[name] = pd.DataFrame({
            "Date": pd.date_range(START, periods=days).strftime("%Y-%m-%d"),
            "# of Impressions": rng.choice(np.arange(60_000, 140_000), days, replace=False),
            "# of Purchase": rng.poisson(500, days),
        })  # fmt: skip
        tables[name].to_csv(f"{name}.csv", index=False, sep=";")
    control = tables["control_group"]
    means = {"purchase": control["# of Purchase"].sum() / control["# of Impressions"].sum()}
    return Truth(["control_group.csv", "test_group.csv"], {"control": days, "test": days}, means)


def assigned(rng, n, arms, days=7):
    return pd.DataFrame(
        {"customer": [f"c{i:05}x" for i in range(n)], "arm": arms, "at": moments(rng, n, 0, days)}
    )


def orders_of(rng, users, rows, first=-14, days=28):
    who = rng.choice(users["customer"], rows)
    return pd.DataFrame(
        {"buyer": who, "placed": moments(rng, rows, first, days), "total": rng.gamma(2, 20, rows).round(2)}
    )


def since_assignment(users, events, arm):
    joined = events.merge(users[users["arm"] == arm], left_on="buyer", right_on="customer")
    return joined[joined["placed"] >= joined["at"]]


def revenue(users, orders, arm):
    return since_assignment(users, orders, arm)["total"].sum() / (users["arm"] == arm).sum()


def an_id_under_two_names(rng, n=4_000):
    users = assigned(rng, n, rng.choice(["Original", "Variation #1"], n))
    orders = orders_of(rng, users, 9_000)
    users.rename(columns={"arm": "Variation", "at": "bucketed_on"}).to_csv("visitors.csv", index=False)
    orders.assign(order_no=np.arange(len(orders))).to_csv("sales.csv", index=False)
    units = sizes(users["arm"], "Original", "Variation #1")
    return Truth(
        ["sales.csv", "visitors.csv"], units, {"total": revenue(users, orders, "Original")}, ["order_no"]
    )


def requests_with_latency(rng, n=3_000):
    users = assigned(rng, n, rng.choice(["A", "B"], n))
    log = orders_of(rng, users, 30_000, 0, 14).drop(columns="total")
    log = log.assign(latency_ms=rng.lognormal(5, 0.4, len(log)).round(), clicked=rng.random(len(log)) < 0.3)
    users.to_parquet("assignments.parquet")
    log.rename(columns={"buyer": "customer"}).to_json(
        "requests.jsonl", orient="records", lines=True, date_format="iso"
    )
    means = {"latency": since_assignment(users, log, "A")["latency_ms"].quantile(0.95)}
    return Truth(["assignments.parquet", "requests.jsonl"], sizes(users["arm"], "A", "B"), means)


def with_a_table_of_attributes(rng, n=4_000):
    users = assigned(rng, n, rng.choice(["control", "treatment"], n))
    orders = orders_of(rng, users, 9_000)
    about = users[["customer"]].assign(country=rng.choice(["de", "fr", "jp"], n), age=rng.integers(18, 80, n))
    about.assign(signed_up=moments(rng, n, -900, 800)).to_csv("customers.csv", index=False)
    users.to_csv("split.csv", index=False)
    orders.to_parquet("orders.parquet")
    units, means = sizes(users["arm"], "control", "treatment"), {"total": revenue(users, orders, "control")}
    return Truth(["customers.csv", "orders.parquet", "split.csv"], units, means, ["age", "customers"])


def exposures_of_many_experiments(rng, n=4_000):
    users = assigned(rng, n, rng.choice(["control", "treatment"], n))
    others = [
        assigned(rng, n // 2, rng.choice(["control", one], n // 2)).assign(experiment_id=one)
        for one in ("logo", "ranker")
    ]
    again = users[:900].assign(at=users["at"] + pd.Timedelta(hours=30))
    ours = pd.concat([users, again]).assign(experiment_id="checkout")
    pd.concat([*others, ours]).rename(columns={"arm": "variation_id"}).to_parquet("exposures.parquet")
    (orders := orders_of(rng, users, 9_000)).to_parquet("orders.parquet")
    units, means = sizes(users["arm"], "control", "treatment"), {"total": revenue(users, orders, "control")}
    return Truth(["exposures.parquet", "orders.parquet"], units, means)


def a_ramp(rng, n=12_000):
    users = assigned(rng, n, "control", days=12)
    share = np.where(users["at"] < START + pd.Timedelta(days=5), 0.1, 0.5)
    users["arm"] = np.where(rng.random(n) < share, "treatment", "control")
    users.to_csv("ramp.csv", index=False)
    orders_of(rng, users, 20_000).to_csv("orders.csv", index=False)
    return Truth(["ramp.csv", "orders.csv"], sizes(users["arm"], "control", "treatment"), {"total": None})


def days_of_unequal_arms(rng, days=14):
    table = pd.DataFrame({"date": pd.date_range(START, periods=days).repeat(2), "variant": ["A", "B"] * days})
    table["users"] = rng.poisson(np.where(table["variant"] == "A", 1_200, 2_800))
    table["conversions"] = rng.binomial(table["users"], 0.04)
    table.to_csv("daily.csv", index=False)
    control = table[table["variant"] == "A"]
    return Truth(
        ["daily.csv"], {"A": days, "B": days}, {"conv": control["conversions"].sum() / control["users"].sum()}
    )


def running_totals(rng, days=14):
    table = pd.DataFrame(
        {"day": pd.date_range(START, periods=days).repeat(2), "variation": ["Original", "New"] * days}
    )
    visitors = pd.Series(rng.poisson(200, 2 * days))
    for name, counts in {"visitors": visitors, "conversions": pd.Series(rng.binomial(visitors, 0.1))}.items():
        table[name] = counts.groupby(table["variation"]).cumsum()
    table.to_csv("report.csv", index=False)
    control, new = table.iloc[-2], table.iloc[-1]
    units = {"Original": control["visitors"], "New": new["visitors"]}
    return Truth(["report.csv"], units, {"conversions": control["conversions"] / control["visitors"]})


def one_log_with_a_shared_value(rng, n=2_000):
    users = assigned(rng, n, rng.choice(["control", "treatment", "NA"], n))
    orders, loads = orders_of(rng, users, 3_000), orders_of(rng, users, 5_000)
    rows = [
        users.rename(columns={"at": "time", "arm": "variant"}).assign(event="$experiment_started"),
        *(
            table.set_axis(["customer", "time", "value"], axis=1).assign(event=event)
            for event, table in {
                "purchase": orders,
                "page_load_time": loads.assign(total=loads["total"] * 30),
            }.items()
        ),
    ]
    pd.concat(rows).to_parquet("export.parquet", index=False)
    means = {"purchase_value": revenue(users, orders, "control")}
    means["load"] = 30 * since_assignment(users, loads, "control")["total"].quantile(0.95)
    return Truth(["export.parquet"], sizes(users["arm"], "control", "treatment"), means)


def orders_beside_daily_visitors(rng, n=900):
    orders = pd.DataFrame({"transactionId": rng.choice(10**9, n), "visitorId": rng.choice(10**9, n)})
    orders = orders.assign(
        date=moments(rng, n, 0, 10).date, revenue=rng.gamma(2, 20, n), group=rng.choice(["A", "B"], n)
    )
    orders.to_csv("orders.csv", index=False)
    days = pd.DataFrame({"date": pd.date_range(START, periods=10).repeat(2), "group": ["A", "B"] * 10})
    days.assign(visitors=np.arange(20) // 2 + 1_000).to_csv("visitors.csv", index=False)
    means = {"revenue": orders["revenue"][orders["group"] == "A"].sum() / 10_045}
    return Truth(["orders.csv", "visitors.csv"], {"A": 10_045, "B": 10_045}, means)


def stores_by_week(rng, stores=135):
    table = pd.DataFrame({"MarketID": rng.integers(1, 11, stores), "LocationID": np.arange(stores) * 3 + 1})
    table = table.assign(Promotion=np.arange(stores) % 3 + 1).merge(
        pd.DataFrame({"week": range(1, 5)}), how="cross"
    )
    table["SalesInThousands"] = rng.gamma(10, 5, len(table)).round(2)
    table.to_csv("stores.csv", index=False)
    means = {"sales": table["SalesInThousands"][table["Promotion"] == 1].mean()}
    return Truth(["stores.csv"], dict.fromkeys("123", 45), means, ["promotion", "week"], "1")


def a_sheet_for_each_arm_with_blanks(rng, n=400):
    sheets = {
        name: np.where(rng.random(n) < 0.3, rng.gamma(2, 20, n), np.nan)
        for name in ("Control Group", "Test Group")
    }
    with pd.ExcelWriter("test.xlsx") as book:
        for place, (name, paid) in enumerate(sheets.items()):
            pd.DataFrame({"user": np.arange(n) + place * n, "revenue": paid}).to_excel(
                book, sheet_name=name, index=False
            )
    return Truth(["test.xlsx"], dict.fromkeys(sheets, n), {"revenue": np.nansum(sheets["Control Group"]) / n})


LAYOUTS = (
    days_of_unequal_arms,
    running_totals,
    one_log_with_a_shared_value,
    orders_beside_daily_visitors,
    stores_by_week,
    a_sheet_for_each_arm_with_blanks,
    game_gates,
    ad_survey,
    many_flags,
    saved_with_its_index,
    a_file_for_each_arm,
    an_id_under_two_names,
    requests_with_latency,
    with_a_table_of_attributes,
    exposures_of_many_experiments,
    a_ramp,
)
