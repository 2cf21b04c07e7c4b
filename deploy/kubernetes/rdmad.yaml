# rdmad on every node. Name your own copy of the image in both containers, then: kubectl apply -f rdmad.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: rdmad
  labels:
    # The lower levels forbid the host's namespaces and folders.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: rdmad
  namespace: rdmad
data:
  # After a change: kubectl -n rdmad rollout restart daemonset rdmad
  rdmad.toml: |
    # To only look, with no grant, quota or elastic QP:
    # monitor_only = true

    [http]
    # The probes and Prometheus come here. It serves only health and metrics; the API stays on the node's loopback.
    metrics_listen = "0.0.0.0:9475"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdmad
  namespace: rdmad
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rdmad
  updateStrategy:
    rollingUpdate:
      # Open connections live through it. With a surge, two daemons would want one socket.
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rdmad
      annotations:
        kubectl.kubernetes.io/default-container: rdmad
        prometheus.io/scrape: "true"
        prometheus.io/port: "9475"
    spec:
      # The kernel names a holder by its pid on the node, and /proc then gives its job and its limits.
      hostPID: true
      # RoCE addresses, routes and the pause counters belong to the node's interfaces.
      hostNetwork: true
      # It never calls Kubernetes.
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A node that is short of memory, or tainted as unfit, is when it is needed most.
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: rdmad
          image: localhost/rdmad:0.3.0
          args: [rdmad]
          securityContext:
            # For two things that no capability gives: leave to open /dev/infiniband, and the node's cgroup namespace,
            # without which no job can be named. The image gives up root and every capability before the daemon starts.
            privileged: true
            readOnlyRootFilesystem: true
          ports:
            - {name: metrics, containerPort: 9475}
          startupProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: metrics}
            timeoutSeconds: 5
          # This is about the daemon alone. A dead port never restarts it.
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            # No limit: the slabs that it hands out are charged to it, up to pool.limit.
            requests: {cpu: 20m, memory: 192Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/rdmad, readOnly: true}
            - {name: socket, mountPath: /run/rdmad}
            - {name: history, mountPath: /var/lib/rdmad}
            - {name: devices, mountPath: /dev/infiniband}
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
        # Without this container all else works, but only refusals under `rdmactl run` are seen, and no limit is raised.
        - name: rdmad-root
          image: localhost/rdmad:0.3.0
          args: [rdmad-root]
          securityContext:
            # For /dev/kmsg and the node's cgroup namespace. The image leaves it no network, and these capabilities:
            # BPF, PERFMON and SYS_ADMIN to trace, SYS_RESOURCE to raise memlock limits, SYSLOG for drivers' errors.
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/rdmad, readOnly: true}
            - {name: socket, mountPath: /run/rdmad, readOnly: true}
            - {name: cgroup-limits, mountPath: /run/rdmad-root}
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
      volumes:
        - name: config
          configMap: {name: rdmad}
        # Other pods find the socket here, and the books beside it must outlive this pod.
        - name: socket
          hostPath: {path: /run/rdmad, type: DirectoryOrCreate}
        - name: cgroup-limits
          hostPath: {path: /run/rdmad-root, type: DirectoryOrCreate}
        # Jobs and refusals outlive a boot.
        - name: history
          hostPath: {path: /var/lib/rdmad, type: DirectoryOrCreate}
        # The container's own /dev would miss a device that comes later.
        - name: devices
          hostPath: {path: /dev/infiniband, type: DirectoryOrCreate}
        # Only the folders' names are read, which give each pod's namespace and name.
        - name: pod-names
          hostPath: {path: /var/log/pods, type: DirectoryOrCreate}
---
# For a Prometheus that finds its targets by service. The alerts expect the job's name to be rdmad.
apiVersion: v1
kind: Service
metadata:
  name: rdmad
  namespace: rdmad
  labels:
    app.kubernetes.io/name: rdmad
spec:
  clusterIP: None
  # Else a daemon that is down would vanish from the targets, and raise no alert.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: rdmad
  ports:
    - {name: metrics, port: 9475, targetPort: metrics}
---
# For node-problem-detector, in its own namespace. Mount this at /rdmad in its pod, give that NODE_IP from status.hostIP,
# and add --config.custom-plugin-monitor=/rdmad/monitor.json. A failure then sets the node's condition RdmaUnfit.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rdmad-node-problem-detector
  namespace: kube-system
data:
  monitor.json: |
    {
      "plugin": "custom",
      "pluginConfig": {
        "invoke_interval": "30s",
        "timeout": "10s",
        "max_output_length": 240,
        "concurrency": 1,
        "enable_message_change_based_condition_update": true
      },
      "source": "rdmad",
      "conditions": [{"type": "RdmaUnfit", "reason": "RdmaIsFit", "message": "rdmad finds no failure"}],
      "rules": [
        {"type": "permanent", "condition": "RdmaUnfit", "reason": "RdmaFailure", "path": "/bin/bash", "args": ["/rdmad/check"]}
      ]
    }
  check: |
    # The detector's image has no rdmactl, so this reads the same findings from the metrics, with bash alone.
    cannot_tell() { echo "cannot tell: $1"; exit 2; }
    get() {
      { printf 'GET %s HTTP/1.0\r\n\r\n' "$1" >&0 && timeout 4 cat; } <>"/dev/tcp/${NODE_IP:-127.0.0.1}/${RDMAD_METRICS_PORT:-9475}"
    } 2>/dev/null
    # Until it is ready, it has not looked.
    [[ $(get /readyz) == "HTTP/1."?" 200 "* ]] && metrics=$(get /metrics) || cannot_tell "rdmad is away, slow or starting"
    grep -q '^# TYPE rdmad_finding ' <<<"$metrics" || cannot_tell "rdmad gave no findings"
    failures=$(sed -n 's/^rdmad_finding{id="\([a-z_]*\)",severity="failure",subject="\(.*\)"}.*/\1 \2/p' <<<"$metrics")
    [ -z "$failures" ] || { echo "${failures//$'\n'/, }"; exit 1; }
    echo ok
