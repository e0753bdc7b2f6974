"""From slides, sheets and a project to a run's plan."""
