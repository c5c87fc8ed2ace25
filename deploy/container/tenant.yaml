# The tenant "shop", and a pod of its own that asks for no GPU. See docs/containers.md.
apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels:
    # This forbids hostPath, with which a pod could mount another tenant's socket.
    pod-security.kubernetes.io/enforce: restricted
---
# The folder and not the socket, which each start of the daemon makes anew.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: gpuops-shop
spec:
  hostPath: {path: /run/gpuops/shop, type: Directory}
  claimRef: {namespace: shop, name: gpuops}
  storageClassName: ""
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpuops
  namespace: shop
spec:
  volumeName: gpuops-shop
  storageClassName: ""
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Mi}
---
apiVersion: v1
kind: Pod
metadata:
  name: client
  namespace: shop
spec:
  restartPolicy: OnFailure
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  securityContext:
    runAsNonRoot: true
    runAsUser: 65534
    runAsGroup: 65534
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: client
      image: gpuops-client
      imagePullPolicy: IfNotPresent
      command: [python, -c]
      args:
        - |
          import gpuops
          gpu = gpuops.connect()
          gpu.put("vectors", [[1.0, 0.0], [0.0, 1.0], [3.0, 4.0]])
          print(gpu.eval("norm(v, axis=1)", v=gpu.named("vectors")))
      env:
        - {name: GPUOPS_SOCKET, value: /run/gpuops/gpuops.sock}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: gpuops, mountPath: /run/gpuops, readOnly: true}
  volumes:
    - name: gpuops
      persistentVolumeClaim: {claimName: gpuops, readOnly: true}
