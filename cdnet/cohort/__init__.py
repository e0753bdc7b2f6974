"""The cohort: reading label sheets, matching their rows to slides, and splitting the patients."""
