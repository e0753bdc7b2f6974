# A Pushgateway for cdnet's tasks, with what the Prometheus Operator and Grafana need. See docs/monitoring.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kubeflow
resources:
  - pushgateway.yaml
  - scrape.yaml
  - alerts.yaml
configMapGenerator:
  - name: cdnet-dashboard
    files:
      - cdnet.json=dashboard.json
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
