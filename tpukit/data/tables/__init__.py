"""Tables: from a file to cells, from cells to values, and from values to features."""
