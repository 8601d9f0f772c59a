"""`init`: the one place where undilute guesses. Each guess is written down, with its alternatives."""
