# gpuopsd on each node that has a GPU, with a socket for each tenant. See docs/containers.md.
apiVersion: v1
kind: Namespace
metadata:
  name: gpuops
  labels:
    # The daemon's pod mounts folders of its node.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuopsd
  namespace: gpuops
data:
  gpuopsd.conf: |
    # Each tenant is a uid of its own. Any process that has the folder mounted may connect.
    [socket /run/gpuops/shop/gpuops.sock]
    user = 20001
    socket_mode = 0666

    [user 20001]
    device_memory = 8G

    [socket /run/gpuops/lab/gpuops.sock]
    user = 20002
    socket_mode = 0666
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuopsd
  namespace: gpuops
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuopsd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuopsd
    spec:
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      # A stop saves the named arrays, and what is unsaved after this time is lost.
      terminationGracePeriodSeconds: 600
      securityContext:
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes them for root. The mode keeps the node's own users from the sockets.
        - name: folders
          image: gpuops-daemon
          imagePullPolicy: IfNotPresent
          command: [install, -d, -o, "10001", -g, "10001", -m, "700"]
          args: [/run/gpuops, /var/lib/gpuops, /var/cache/gpuops]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: sockets, mountPath: /run/gpuops}
            - {name: state, mountPath: /var/lib/gpuops}
            - {name: cache, mountPath: /var/cache/gpuops}
      containers:
        - name: gpuopsd
          image: gpuops-daemon
          imagePullPolicy: IfNotPresent
          args: [--backend, cuda, --config, /etc/gpuops/gpuopsd.conf]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Loading the named arrays can take a while.
          startupProbe:
            exec: {command: [gpuopsctl, metrics]}
            timeoutSeconds: 5
            failureThreshold: 60
          # Not `status`, which also fails on a full disk: a restart would lose what is unsaved.
          livenessProbe:
            exec: {command: [gpuopsctl, metrics]}
            timeoutSeconds: 30
            periodSeconds: 30
          readinessProbe:
            exec: {command: [gpuopsctl, status]}
            timeoutSeconds: 5
          volumeMounts:
            - {name: sockets, mountPath: /run/gpuops}
            - {name: state, mountPath: /var/lib/gpuops}
            - {name: cache, mountPath: /var/cache/gpuops}
            - {name: config, mountPath: /etc/gpuops, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: sockets
          hostPath: {path: /run/gpuops, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/gpuops, type: DirectoryOrCreate}
        - name: cache
          hostPath: {path: /var/cache/gpuops, type: DirectoryOrCreate}
        - name: config
          configMap: {name: gpuopsd}
        - name: scratch
          emptyDir: {}
