"""`funnel`: whether a unit did every step, in order. Each step is an `any`, from the last one on."""

from undilute.metrics.kinds.any import Ever


class FunnelStep(Ever):
    key, missing, ordered = "funnel", None, True


KINDS = (FunnelStep(),)
