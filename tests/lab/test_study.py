import json

import numpy as np
import pandas as pd
import pytest

from undilute import UndiluteError, lab
from undilute.lab.sato import markets, recommenders


@pytest.fixture(scope="module")
def market():
    return markets._synthetic(np.random.default_rng(0), users=500, items=80)


def test_the_study_repeats_the_papers_findings(market, tmp_path):
    found = lab.study(market, pairs=[("CUBN-O", "UBN")], runs=400, users=[10, 30, 100, 400])
    causal, shown = (
        {one.name: getattr(one, figure) for one in found.recommenders}
        for figure in ("causal_effect", "outcome_when_shown")
    )
    assert len(causal) == 6 and causal["CUBN-O"] > causal["UBN"] and shown["CUBN-O"] < shown["UBN"]
    by_method = {one.method: one for one in found.evaluations}
    assert all(
        abs(by_method[name].bias) < 3.5 * by_method[name].bias_error
        for name in ("AB-total", "EPI-RCT", "CBI-IPS", "CBI-DR", "AGREE-DR")
    )
    assert by_method["AB-list"].wrong_signs[-1] > 0.9
    assert by_method["CBI-IPS"].spread < by_method["AB-total"].spread / 2
    found.plot(tmp_path / "signs.png")
    assert (tmp_path / "signs.png").read_bytes().startswith(b"\x89PNG")
    assert "CBI-IPS" in str(found) and json.dumps(found.to_dict(), allow_nan=False)


def test_users_bring_their_own_lists(market):
    best = np.argsort(market.untreated - market.treated)[:, :5]
    rows = [
        (user, ranker, item)
        for user in range(300)
        for ranker, items in (("mine", best[user]), ("theirs", range(4)))
        for item in items
    ]
    lists = pd.DataFrame(rows, columns=["unit", "ranker", "item"])
    found = lab.study(market, lists, runs=100, users=[20])
    assert found.users == 300 and found.evaluations[0].truth > 0.1
    with pytest.raises(UndiluteError, match="no unit"):
        lab.study(market, lists.assign(item=999))


def test_complete_journeys_rates(tmp_path):
    """Two households visit for 10 weeks. Tea is mailed in the first 4 at the first one's store."""
    sales = [(who, who, 1, week) for who in (1, 2) for week in range(10)] + [
        (1, 1, 2, week) for week in (0, 1, 2, 9)
    ]
    sales += [(2, 2, 2, week) for week in range(3, 9)]
    pd.DataFrame(sales, columns=["household_key", "STORE_ID", "PRODUCT_ID", "WEEK_NO"]).to_csv(
        tmp_path / "transaction_data.csv", index=False
    )
    pd.DataFrame({"product_id": [1, 2], "product_type": ["milk", "tea"]}).to_parquet(
        tmp_path / "products.parquet"
    )
    pd.DataFrame(
        {"product_id": 2, "store_id": 1, "week": range(5), "mailer_location": list("AAAA0")}
    ).to_parquet(tmp_path / "promotions.parquet")
    market = lab.load_market(tmp_path)
    rates = [
        rate[0, market.items.index("tea")] for rate in (market.treated, market.untreated, market.recommended)
    ]
    assert rates == pytest.approx(
        [(3 + 0.4 * 1.5) / (4 + 0.4 * 2), (1 + 0.4 * 3.5) / (6 + 0.4 * 8), (4 + 0.4 * 2) / 14]
    )


@pytest.mark.parametrize(("name", "separator"), [("u.data", "\t"), ("ratings.dat", "::")])
def test_movielens_recommends_a_hundred_items_a_user(tmp_path, name, separator):
    rng = np.random.default_rng(0)
    rows = [
        (user, item, 1 + item % 5, 0) for user in range(60) for item in rng.choice(300, 60, replace=False)
    ]
    (tmp_path / name).write_text("\n".join(separator.join(map(str, row)) for row in rows))
    market = lab.load_market(tmp_path)
    assert market.recommended.sum(1) == pytest.approx(100, abs=0.1)
    assert np.corrcoef(market.treated.mean(0), [int(item) % 5 for item in market.items])[0, 1] > 0.7


def test_neighbours_score_by_the_papers_formula():
    z, y = np.random.default_rng(0).random((2, 6, 4)) < 0.6
    scores = recommenders.recommenders(z, y, recommenders.Settings(cubn_o=(9, 0.5, 2.0)), None)["CUBN-O"]()
    w = np.array(
        [0] + [((y[0] & other).sum() / np.sqrt(max(y[0].sum() * other.sum(), 1))) ** 0.5 for other in y[1:]]
    )
    assert scores[0] == pytest.approx(w @ (z & y) / (2 + w @ z) - w @ (~z & y) / (2 + w @ ~z), abs=1e-6)
