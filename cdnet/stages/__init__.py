"""One function for each box of the pipeline. A task with nothing to compute never imports torch."""
