"""What can be wrong with an experiment. A check may withhold a verdict, and names the key that settles it."""
