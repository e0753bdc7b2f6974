"""Everything that is laid out for people: the HTML report, the model card, study tables and heat maps."""
