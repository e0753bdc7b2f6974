"""Runs the graph on Slurm. The command's own process submits each heavy stage's jobs, and waits for them."""
