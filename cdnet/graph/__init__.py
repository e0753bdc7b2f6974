"""The order of the stages, and the plan, results and history of a run."""
