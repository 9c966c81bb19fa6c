# Eight ranks on a read-only root. One download, before the server starts, serves them all.
#
#   kubectl create configmap kernels-lock --from-file=kernelpkg.lock
apiVersion: v1
kind: Pod
metadata:
  name: server
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
  volumes:
    - { name: kernels, emptyDir: {} }
    - { name: scratch, emptyDir: {} }
    - { name: shm, emptyDir: { medium: Memory } }
    - { name: lock, configMap: { name: kernels-lock } }
  initContainers:
    - name: kernels
      image: registry.example.com/server:latest
      command: [kernelpkg, download-kernels, --registry, "https://kernels.example.com", --arch, "9.0"]
      env:
        - { name: KERNELPKG_CACHE, value: /var/kernels }
        - { name: KERNELPKG_LOCK, value: /etc/kernels/kernelpkg.lock }
      securityContext: { readOnlyRootFilesystem: true }
      volumeMounts:
        - { name: kernels, mountPath: /var/kernels }
        - { name: lock, mountPath: /etc/kernels, readOnly: true }
  containers:
    - name: server
      image: registry.example.com/server:latest
      command: [torchrun, --standalone, --nproc-per-node=8, serve.py]
      env:
        - { name: KERNELPKG_PATH, value: /var/kernels }
        - { name: KERNELPKG_LOCK, value: /etc/kernels/kernelpkg.lock }
        - { name: KERNELPKG_ON_MISS, value: error }
        - { name: KERNELPKG_FLASHINFER, value: "1" }
        - { name: HOME, value: /tmp } # FlashInfer writes a log as it is imported
      securityContext: { readOnlyRootFilesystem: true }
      resources:
        limits: { nvidia.com/gpu: 8 }
      startupProbe:
        exec: { command: [kernelpkg, status] }
        timeoutSeconds: 30
      volumeMounts:
        - { name: kernels, mountPath: /var/kernels, readOnly: true }
        - { name: lock, mountPath: /etc/kernels, readOnly: true }
        - { name: scratch, mountPath: /tmp }
        - { name: shm, mountPath: /dev/shm }
