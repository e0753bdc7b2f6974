"""Multiple-instance learning: slide-level models (`networks`), their training and their evaluation.

A bag is one slide's features, with one row for each patch. Shapes are written with these letters:
B bags, N patches in a bag, F features, C outputs, K members of an ensemble, G its parts, P parameters of one member.
"""
