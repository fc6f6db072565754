# A run on Kubernetes with KubeRay 1.5.1 or later: kubectl apply -f jobs/rayjob.yaml
# Fill in the image (docs/clusters.md builds it), the bucket, and a secret with HF_TOKEN and AWS_*.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-rlhf
spec:
  entrypoint: >-
    python jobs/train.py grpo_gsm8k output_dir=s3://YOUR-BUCKET/runs/gsm8k
  backoffLimit: 3  # a lost head starts the job again, and it resumes from the bucket
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # Ray needs a token, which KubeRay then makes and gives to every pod
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: YOUR-IMAGE
              envFrom: [{secretRef: {name: ray-rlhf}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR-IMAGE
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
