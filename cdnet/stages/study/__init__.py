"""A study: several encoders on one cohort and one split.

The study's own run tiles the slides. The rest is ordinary runs on the same slides, named after it: one that
pre-trains each encoder, one that embeds with them all, and one that evaluates each row.
"""
