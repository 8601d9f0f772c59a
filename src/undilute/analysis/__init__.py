"""From a spec and an engine to effects, findings and verdicts."""
