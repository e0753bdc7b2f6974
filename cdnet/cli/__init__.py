"""The `cdnet` command: arguments and printing only."""
