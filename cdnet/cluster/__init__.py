"""Kubernetes, the Kubeflow Pipelines API and Prometheus."""
