"""The statistics again, row by row in pandas, sharing no code with the product.

Variances come from each unit's influence, by numerical differentiation, not from moments.
"""

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

DAY = pd.Timedelta(days=1)


def values(kind, events, units):
    """Each unit's numerator and denominator for one of `support.METRICS`."""

    def total(series, rows=events):
        return series.astype(float).groupby(rows["user"]).sum().reindex(units, fill_value=0.0).to_numpy()

    def mean(series, rows=events):
        counts = total(series.notna(), rows)
        return np.divide(total(series, rows), counts, out=np.zeros(len(units)), where=counts > 0), (
            counts > 0
        ) * 1.0

    ones = np.ones(len(units))
    if kind == "sessions":
        sessions = events[events["kind"] == "a"].groupby(["user", "session"], as_index=False)["clicked"].max()
        return mean(sessions["clicked"], sessions)
    return {
        "sum": lambda: (total(events["amount"]), ones),
        "count": lambda: (total(events["kind"] == "a"), ones),
        "any": lambda: ((total((events["amount"] > 9) & events["clicked"]) > 0) * 1.0, ones),
        "mean": lambda: mean(events["amount"]),
        "ratio": lambda: (total(events["clicked"] & events["amount"].notna()), total(events["amount"])),
    }[kind]()


def joined(tables):
    return tables["e"].merge(tables["a"][["user", "at"]].rename(columns={"at": "since"}), on="user")


def during(tables, end="2026-02-13"):
    events = joined(tables)
    return events[(events["at"] >= events["since"]) & (events["at"] < end)]


def before(tables, days):
    events = joined(tables)
    return events[(events["at"] < events["since"]) & (events["at"] >= events["since"] - days * DAY)]


def history_covariates(kind, tables, days):
    units, past = tables["a"]["user"], before(tables, days)
    events = past.groupby("user").size().reindex(units, fill_value=0).to_numpy()
    own = list(values(kind, past, units))
    columns = [*own, *values(kind, before(tables, days / 4), units), events, events > 0]
    if kind not in ("mean", "sessions"):
        entered = ((tables["a"]["at"] - tables["a"]["at"].min()) / DAY).to_numpy()
        columns += [entered, *(entered * column for column in own)]
    return np.column_stack(columns).astype(float)


def compare(y, d, variants, variant, x=None, counted=None, strata=None, weights=None, alpha=0.05):
    """Adjusted values, the effect and the lift, with Welch's and Fieller's intervals."""
    variants = np.asarray(variants)
    x = np.zeros((len(y), 1)) if x is None else x
    counted = np.ones(len(y)) if counted is None else counted
    strata = np.zeros(len(y), int) if strata is None else strata
    labels, layers = ["control", *sorted(set(variants) - {"control"})], range(strata.max() + 1)
    data = np.column_stack([y, d, x])
    cells = {(a, s): (variants == label) & (strata == s) for a, label in enumerate(labels) for s in layers}
    sizes = np.array([[cells[a, s].sum() for s in layers] for a in range(len(labels))])
    means = np.array([[data[cells[a, s]].mean(0) for s in layers] for a in range(len(labels))])
    centred = [np.vstack([data[cells[a, s]] - means[a, s] for a in range(len(labels))]) for s in layers]
    fits = [np.linalg.lstsq(rows[:, 2:], rows[:, :2], rcond=1e-9) for rows in centred]
    theta, shares = np.array([fit[0] for fit in fits]), sizes.sum(0) / sizes.sum()

    def estimates(means, shares):
        overall = (means * (sizes / sizes.sum(0))[..., None]).sum(0)
        adjusted = means[..., :2] - np.einsum("asx,sxv->asv", (means - overall)[..., 2:], theta)
        top, bottom = np.einsum("s,asv->va", shares if weights is None else weights, adjusted)
        return np.array(
            [
                top[labels.index(variant)] / bottom[labels.index(variant)] - top[0] / bottom[0],
                top[0] / bottom[0],
            ]
        )

    def slope(function, at):  # complex steps are exact
        return np.array(
            [function(at + 1e-30j * step.reshape(at.shape)).imag / 1e-30 for step in np.eye(at.size)]
        ).reshape(*at.shape, 2)

    effect, control = estimates(means, shares)
    by_mean, by_share = (
        slope(lambda m: estimates(m, shares), means),
        slope(lambda w: estimates(means, w), shares),
    )
    parts, freedom = (
        {},
        np.array([[counted[cells[a, s]].sum() - 1 for s in layers] for a in range(len(labels))]),
    )
    for (a, s), rows in cells.items():
        influence = (data[rows] - means[a, s]) @ by_mean[a, s] / rows.sum()
        parts[a, s] = influence.T @ influence * (freedom[a, s] + 1) / freedom[a, s]
    covariance = sum(parts.values()) + np.cov(by_share[strata].T, ddof=0) / len(y)
    variances = np.array([part[0, 0] for part in parts.values()]).reshape(freedom.shape)
    spare, rank = freedom.sum(0), np.array([fit[2] for fit in fits])
    kept, hidden = (spare - rank) / spare, (spare - 1 - rank) / (spare - 1)
    degrees = variances.sum() ** 2 / (variances**2 / (freedom * kept)).sum()
    widen, se = np.sqrt((variances / kept / hidden).sum() / variances.sum()), np.sqrt(covariance[0, 0])
    critical = stats.t.ppf(1 - alpha / 2, degrees) * widen

    def excess(lift):
        contrast = np.array([1, -lift * np.sign(control)])
        return (effect - lift * abs(control)) ** 2 - critical**2 * contrast @ covariance @ contrast

    lift = effect / abs(control)
    return {
        "control_value": control,
        "effect": effect,
        "se": se,
        "ci": (effect - critical * se, effect + critical * se),
        "p": 2 * stats.t.sf(abs(effect) / se / widen, degrees),
        "lift": lift,
        "lift_ci": tuple(optimize.brentq(excess, lift, lift + side, xtol=1e-14) for side in (-100, 100)),
    }


def in_order(steps):
    """Who has a row in each of these frames, each at or after the last."""
    reached = steps[0].groupby("user")["at"].min()
    for rows in steps[1:]:
        reached = rows[rows["at"] >= rows["user"].map(reached)].groupby("user")["at"].min()
    return reached.index


def further(kind, events, orders, units):
    """Each unit's numerator and denominator for one of `support.FURTHER`."""

    def each(by_user):
        return by_user.reindex(units, fill_value=0).to_numpy(float)

    clicks, amounts, lag = (
        events[events["clicked"]],
        events.groupby("user")["amount"],
        events["at"] - events["since"],
    )
    spent, reaches = each(orders.groupby("user")["amount"].sum()), each(amounts.sum().round(6)) >= 40
    steps = events[events["kind"] == "a"], clicks, orders[orders["amount"] > 7]
    numerator = {
        "distinct": each(clicks["at"].dt.date.groupby(clicks["user"]).nunique()),
        "amounts": each(amounts.nunique()),
        "at_least": reaches,
        "large": each(amounts.mean().round(9)) >= 8,
        "funnel": units.isin(in_order(steps)),
        "orders": spent,
        "ratio_of": spent,
        "first_day": units.isin(events["user"][events["clicked"] & (lag < DAY)]),
        "retained": units.isin(events["user"][(lag >= 7 * DAY) & (lag < 9 * DAY)]),
    }[kind]
    return np.asarray(numerator, float), reaches * 1.0 if kind == "ratio_of" else np.ones(len(units))


def quantile(level, values, owners, variants, covariates=None):
    """Control's and treatment's quantiles, and the error of their difference.

    `owners` has each value's unit, and `covariates` gives a matrix of the units' at a threshold.
    """
    found, influences, size = [], [], np.bincount(owners, minlength=len(variants))
    cells = [np.asarray(variants == label) for label in ("control", "treatment")]
    for own in cells:
        mine = values[own[owners]]
        threshold = np.quantile(mine, level) * (1 + 1e-10)
        y = np.column_stack([np.bincount(owners, values > threshold, len(variants)), size])
        x = np.zeros((len(y), 1)) if covariates is None else covariates(threshold)
        centred = [np.vstack([one[cell] - one[cell].mean(0) for cell in cells]) for one in (x, y)]
        theta = np.linalg.lstsq(*centred, rcond=1e-9)[0]
        top, bottom = y[own].mean(0) - (x[own].mean(0) - x.mean(0)) @ theta
        fitted, plain = (one @ [1, -top / bottom] / bottom for one in (x @ theta, y))
        each = fitted / len(y) + own * (plain - fitted) / own.sum()
        counted = size > 0 if size.max() == 1 else size >= 0
        for cell in cells:
            each[cell] = (each[cell] - each[cell].mean()) / np.sqrt(1 - 1 / counted[cell].sum())
        se, centre = np.sqrt(each @ each), level + top / bottom - np.mean(mine > threshold)
        low, value, high = np.quantile(mine, centre + se * np.array([-2, 0, 2]))
        found.append(value)
        odds = special.logit(centre + 2 * se) - special.logit(centre - 2 * se)
        influences.append(each * (high - low) / odds / (centre * (1 - centre)))
    return *found, np.linalg.norm(influences[1] - influences[0])
