"""Multiple-instance learning: slide-level models (`networks`), their training, and the statistics of their results.

A bag is one slide's features, with one row for each patch. Shapes are written with these letters:
B bags, N patches in a bag, F features, C classes or outputs, K classifiers in an ensemble, P parameters of one.
"""
