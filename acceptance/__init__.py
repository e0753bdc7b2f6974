"""Tests that run on a real Kubeflow, which the user names. docs/kubernetes.md says how to start them."""
