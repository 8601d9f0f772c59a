"""Many experiments at once: from summaries, against each other, and in review."""
