"""One module for each stage, which it holds as `STAGE`. Their order is in `cdnet.graph.order`.

A stage finds its outputs in the store, or computes them. One with nothing to compute never imports torch.
"""
