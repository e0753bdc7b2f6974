"""Kubeflow pipelines, and running them on one machine. Import them as `cdnet.pipelines`."""
