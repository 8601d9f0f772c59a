"""From the spec's sources to typed rows: files, frames, expressions, ids, labels and clocks."""
