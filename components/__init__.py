"""One Kubeflow component for each step. Import them as `cdnet.components`."""
