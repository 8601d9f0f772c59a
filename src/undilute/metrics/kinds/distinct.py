"""`distinct`: how many different values a unit has.

Each value counts at its first row, so the parts of a unit's time add up, and what came before a trigger does
not depend on what followed.
"""

from undilute.metrics.kinds.totals import Count


class Distinct(Count):
    key, counts_repeats = "distinct", False
    ordered = once_per_value = True


KINDS = (Distinct(),)
