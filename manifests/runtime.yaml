# The pods of pre-training. Each TrainJob adds its image, command, nodes, resources and placement.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: cdnet-pretrain
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # One lost pod ends the job, so no rank waits on its GPU. The pretrain task starts the next job.
              backoffLimit: 0
              template:
                metadata:
                  annotations:
                    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
                    sidecar.istio.io/inject: "false"
                spec:
                  restartPolicy: Never
                  serviceAccountName: cdnet-trainer
                  # Time to write a checkpoint and upload it. A pre-empted Spot machine gives about 15 seconds, whatever
                  # this says. If that is too little, the next job resumes from the last periodic checkpoint.
                  terminationGracePeriodSeconds: 120
                  # With this, cdnet is not process 1, which would ignore a SIGTERM that comes while Python starts.
                  shareProcessNamespace: true
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 1000
                    seccompProfile:
                      type: RuntimeDefault
                  containers:
                    - name: node
                      image: cdnet
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities:
                          drop: [ALL]
                      volumeMounts:
                        - name: shm
                          mountPath: /dev/shm
                        - name: scratch
                          mountPath: /tmp
                  volumes:
                    - name: shm
                      emptyDir:
                        medium: Memory
                    - name: scratch
                      emptyDir: {}
