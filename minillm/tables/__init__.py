"""Tables in batches: one prompt is filled from each row, and the rows are written again with their answers."""
