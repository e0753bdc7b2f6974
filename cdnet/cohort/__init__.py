"""Who is in a study: the label sheet, its match to the slides, and the split."""
