"""Training and testing the slide classifier, and the model and report that result."""
