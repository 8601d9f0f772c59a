"""`init`, followed by `analyze`, on files that it knows nothing of."""

import json
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from layouts import LAYOUTS, a_ramp, exposures_of_many_experiments, game_gates
from support import codes, row

import undilute
from undilute.cli import main


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words, code=0):
    found = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert found.exit_code == code, found.output
    return found.output


def follow(said, control=None):
    """Run the command that a message ends with."""
    words = shlex.split(said[said.rindex("undilute ") :])[1:]
    assert ("LABEL" in words) <= bool(control), said
    Path("saved.json").write_text(run(*(control if word == "LABEL" else word for word in words), "--json"))
    return json.loads(Path("saved.json").read_text())


def first_result(*files, control=None):
    said = run("init", *files)
    assert "does not run" not in said and "[assignments]" not in said
    follow(said, control)
    return undilute.load("saved.json")


def spec():
    return tomllib.loads(Path("experiment.toml").read_text())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_own_numbers(layout):
    truth = layout(np.random.default_rng(0))
    result = first_result(*truth.files, control=truth.control)
    assert list(result.units.items()) == list(truth.units.items())
    assert result.verdicts and not codes(result, "invalid")
    raw = {one.metric.lower(): one for one in result.effects if one.method == "raw" and not one.segment}
    for word, mean in truth.means.items():
        [found] = [effect for name, effect in raw.items() if word in name]
        assert mean is None or found.control_value == pytest.approx(mean)
    assert not [name for name in raw for word in truth.absent if word in name]


@pytest.mark.parametrize(
    ("file", "metric", "variant", "effect", "se"),
    [
        ("hillstrom.csv", "spend", "Mens E-Mail", 0.769827, 0.145247),
        ("new_haven.csv", "voted_1998", "1", 0.027417, 0.008141),
        ("achievement_awards.csv", "passed", "1", 0.047260, 0.048509),
        ("deng_hu_appendix.csv", "success", "treatment", -0.175, 0.0521181**0.5),
    ],
)
def test_public_experiments_give_their_reference_values(datasets, file, metric, variant, effect, se):
    result = first_result(datasets / file)
    found = row(result, "raw", metric, variant)
    assert (found.effect, found.se) == pytest.approx((effect, se), abs=1e-6)
    assert not codes(result, "invalid")


def test_running_summaries_are_reshaped(datasets):
    results = follow(run("init", datasets / "asos_experiments.csv.gz"))
    [effect] = [
        one
        for result in results
        if result["name"] == "036afc/2"
        for one in result["effects"]
        if one["metric"] == "1" and one["headline"]
    ]
    assert (effect["effect"], effect["se"]) == pytest.approx((0.00050658, 0.00067929), abs=1e-8)


def test_a_log_with_no_experiment_is_calibrated(datasets):
    said = run("init", datasets / "online_retail.parquet")
    assert spec()["metrics"]["revenue"]["sum"] == '"Quantity" * "UnitPrice"'
    assert follow(f"{said.strip()} --splits 10")["units"] and "calibrate" in said


def test_it_asks_for_the_end_and_lists_the_alternatives():
    truth = exposures_of_many_experiments(np.random.default_rng(0))
    assert "Give window.end" in run("init", *truth.files)
    assert """= 'checkout'"  # the experiment; or "logo", "ranker\"""" in Path("experiment.toml").read_text()
    said = run("init", *truth.files, "--experiment", "logo", "--end", "2026-03-16", "-o", "logo.toml")
    assert "window.end" not in said and list(follow(said)["units"]) == ["control", "logo"]


def test_a_ramp_gets_its_phases():
    assert "Check `phases`" in run("init", *a_ramp(np.random.default_rng(0)).files)
    phases = [(str(one["start"]), one["split"]["treatment"]) for one in spec()["assignments"]["phases"]]
    assert phases == [("2026-03-02", 10), ("2026-03-07", 50)]


def test_a_loss_of_units_is_not_taken_for_the_plan():
    pd.DataFrame({"group": ["control"] * 10_000 + ["new"] * 9_000, "sales": np.arange(19_000) % 7}).to_csv(
        "t.csv"
    )
    assert codes(first_result("t.csv"), "invalid") == {"sample_ratio_mismatch"}


def test_control_is_not_guessed_from_the_order_of_labels():
    run("init", *game_gates(np.random.default_rng(0)).files)
    assert "say which of" in run("analyze", "experiment.toml", code=2)


def test_a_spec_that_cannot_run_says_why():
    Path("a.csv").write_text("user,variant,date,sales\n1,A,01/02/2026,3\n2,B,03/02/2026,4\n")
    assert "`date_format`" in run("init", "a.csv")
    assert "It runs" in run("init", "a.csv", "--date-format", "%d/%m/%Y", "-o", "other.toml")


def test_names_and_labels_cannot_write_keys():
    odd = 'x"\n[trigger]\nwhen = "1" # \''
    pd.DataFrame({"variant": ["control", odd] * 20, odd: range(40), f"is {odd}": [odd, "y"] * 20}).to_parquet(
        "t.parquet"
    )
    assert first_result("t.parquet").units == {"control": 20, odd: 20}
    assert "trigger" not in spec()


def test_a_table_without_flags_gets_the_whole_command():
    truth = game_gates(np.random.default_rng(0))
    assert follow(run("analyze", "cats.csv", code=2), "gate_30")["units"] == truth.units


def test_money_adds_up_in_one_currency_and_only_if_it_was_paid():
    Path("a.csv").write_text("user_id,variant\n" + "".join(f"{i},{'AB'[i % 2]}\n" for i in range(40)))
    kinds = ["10,USD,paid", "10,usd,not_refunded", "1500,JPY,paid", "10,USD,refunded"]
    Path("pay.csv").write_text(
        "user_id,amount,currency,status\n" + "".join(f"{i},{one}\n" for i in range(40) for one in kinds)
    )
    assert row(first_result("a.csv", "pay.csv"), "raw", "amount").control_value == 20


def test_names_that_say_nothing_leave_control_and_the_primary_to_the_user():
    arms = ["Last chance: 20% off", "Your spring offer"] * 100
    pd.DataFrame(
        {"ユーザーID": range(200), "組": arms, "年齢": np.arange(200) % 9, "売上": np.arange(200) % 7}
    ).to_csv("t.csv")
    said = run("init", "t.csv", "--variant", "組")
    assert "--control LABEL" in said and "Name the `primary`" in said
    assert list(spec()["metrics"]) == ["年齢", "売上"]


def test_like_sheets_are_one_table_unless_one_is_a_copy():
    users = pd.DataFrame(
        {"user": range(300), "arm": ["Type A", "Type B", "Type C"] * 100, "sales": np.arange(300) % 7}
    )
    for file, second in {"weeks.xlsx": users[150:], "copied.xlsx": users[:150]}.items():
        with pd.ExcelWriter(file) as book:
            for name, rows in {"notes": users[["arm"]][:2], "one": users[:150], "two": second}.items():
                rows.to_excel(book, sheet_name=name, index=False)
    assert "would count twice" in run("init", "copied.xlsx", code=2)
    assert first_result("weeks.xlsx").units == {"Type A": 100, "Type B": 100, "Type C": 100}


def test_months_of_a_log_are_one_and_other_like_files_are_asked_about():
    pd.DataFrame({"user": range(40), "variant": ["A", "B"] * 20}).to_csv("users.csv", index=False)
    for place, name in enumerate(("orders_jan", "orders_feb", "refunds")):
        pd.DataFrame({"user": [*range(40)] * 2, "amount": 1 + place}).to_csv(f"{name}.csv", index=False)
    assert (
        row(first_result("users.csv", "orders_jan.csv", "orders_feb.csv"), "raw", "amount").control_value == 6
    )
    assert "the same columns" in run("init", "users.csv", "orders_jan.csv", "refunds.csv", "-o", "other.toml")


def test_days_that_rise_by_leaps_are_no_running_totals():
    visitors = np.repeat([100, 200, 500, 1_000, 2_000], 2)
    days = {"date": pd.date_range("2026-03-02", periods=5).repeat(2), "variant": ["A", "B"] * 5}
    pd.DataFrame(days | {"visitors": visitors, "conversions": visitors // 10}).to_csv("days.csv", index=False)
    assert "Each row sums many units" in run("init", "days.csv")
