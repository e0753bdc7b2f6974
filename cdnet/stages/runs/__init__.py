"""A run's plan and receipts, its course, how it is watched, and what past runs leave behind."""
