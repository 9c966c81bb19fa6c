# The first replica compiles and pushes, and every later one starts warm.
# The image is vLLM's, with `pip install kernelpkg-*.whl boto3` on top.
#
#   kernelpkg keygen push.key
#   kubectl create secret generic kernels-key --from-file=push.key
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 4
  selector:
    matchLabels: { app: chat }
  template:
    metadata:
      labels: { app: chat }
    spec:
      serviceAccountName: chat # may read and write the bucket
      volumes:
        - { name: key, secret: { secretName: kernels-key } }
        - { name: metrics, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory } }
      containers:
        - name: vllm
          image: registry.example.com/vllm-with-kernelpkg:latest
          command:
            - kernelpkg
            - run
            - chat
            - --registry=s3://example-kernels/chat
            - --push
            - --key=/etc/kernels/push.key
            - --shipped-tuning
            - --health-url=http://127.0.0.1:8000/health
            - --metrics=/var/kernels/start.prom
            - --
          args: [vllm, serve, Qwen/Qwen3-0.6B, --port=8000]
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            limits: { nvidia.com/gpu: 1 }
          startupProbe: # long enough for a cold start
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /health, port: http }
          volumeMounts:
            - { name: key, mountPath: /etc/kernels, readOnly: true }
            - { name: metrics, mountPath: /var/kernels }
            - { name: shm, mountPath: /dev/shm }
