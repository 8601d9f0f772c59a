"""What the user asks: the spec's models, and loading them with located errors."""
