"""The analysis of an interleaving experiment. Its log has stages of its own, down to one row per unit."""
