"""Which of a project's models is in use."""
