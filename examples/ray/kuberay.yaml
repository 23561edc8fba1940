# Needs the KubeRay operator, 1.6 or later, and the image from the Dockerfile here. Then:
#   head=$(kubectl get pods -l ray.io/cluster=loadgen,ray.io/node-type=head -o name)
#   kubectl exec -it "$head" -- loadgen ramp llm:8000 --max-concurrency 4096 --ray auto --workers 8
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: loadgen
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"} # the head only coordinates
    template:
      spec:
        containers:
          - name: head
            image: loadgen-ray:0.2.0
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {memory: 4Gi}
  workerGroupSpecs:
    - groupName: senders
      replicas: 8
      minReplicas: 8
      maxReplicas: 8
      rayStartParams: {num-cpus: "1"}
      template:
        spec:
          containers:
            - name: worker
              image: loadgen-ray:0.2.0
              resources: # no CPU limit: a throttled client measures its own delay
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 2Gi}
