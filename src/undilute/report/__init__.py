"""Records to words, tables and charts, for the terminal and for HTML."""
