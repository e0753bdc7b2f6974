# What the pipelines need beside Kubeflow Pipelines and Kubeflow Trainer: kubectl apply -k manifests
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kubeflow
labels:
  - pairs:
      app.kubernetes.io/part-of: cdnet
resources:
  - rights.yaml
  - runtime.yaml
