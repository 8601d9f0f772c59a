"""What a metric is. Only this package knows the kinds: the rest asks a `MetricKind`."""
