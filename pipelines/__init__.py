"""The Kubeflow pipelines. Import them as `cdnet.pipelines`."""
