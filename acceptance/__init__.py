"""Tests that run on a real Kubeflow, which the user names. docs/acceptance.md says how to start them."""
