# The pretrain task starts a TrainJob, adopts it after a retry, reads its pods' logs and deletes it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cdnet-launcher
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [create, get, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cdnet-launcher
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cdnet-launcher
subjects:
  # The account of a run's tasks, in this namespace. On multi-user Kubeflow it is default-editor.
  - kind: ServiceAccount
    name: pipeline-runner
---
# The training pods' account. It has no rights in Kubernetes: grant it the store's bucket and nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cdnet-trainer
automountServiceAccountToken: false
