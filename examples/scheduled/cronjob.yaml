apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: loadgen-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: loadgen-soak
spec:
  schedule: "0 22 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # exit 1 is a finding, not a reason to try again
      activeDeadlineSeconds: 32400
      template:
        spec:
          restartPolicy: Never
          securityContext: {runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: loadgen
              image: loadgen:0.2.0 # built from the Dockerfile here, and pushed where the cluster can pull it
              # Kubernetes restarts the server; loadgen waits for that, and records the outage.
              args: [soak, "llm:8000", -c, "64", --duration, 8h, --wait-ready, 20m]
              env:
                - name: LOADGEN_API_KEY
                  valueFrom:
                    secretKeyRef: {name: loadgen, key: api-key, optional: true}
              resources: # no CPU limit: a throttled client measures its own delay
                requests: {cpu: "1", memory: 512Mi}
              volumeMounts:
                - {name: runs, mountPath: /data}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: loadgen-runs}
