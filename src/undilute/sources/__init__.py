"""What a source holds beyond its columns: how it tells the time, how complete it is, and its ids."""
