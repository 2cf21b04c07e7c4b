# A pod whose programs all run under `rdmactl run`. Its image needs glibc and libibverbs, but nothing of rdmad's.
# Its namespace must allow a hostPath volume. It gets its RDMA device as it would without rdmad, from a device plugin.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
  securityContext:
    runAsUser: 1000
    # The socket's group.
    supplementalGroups: [9474]
  initContainers:
    - name: preload-library
      image: localhost/rdmad:0.3.0
      args: [cp, /usr/lib/rdmad/librdmad-run.so, /rdmad]
      volumeMounts:
        - {name: library, mountPath: /rdmad}
  containers:
    - name: train
      image: localhost/your-image
      env:
        # This is all that `rdmactl run` would set.
        - {name: LD_PRELOAD, value: /rdmad/librdmad-run.so}
      volumeMounts:
        - {name: library, mountPath: /rdmad, readOnly: true}
        - {name: socket, mountPath: /run/rdmad, readOnly: true}
  volumes:
    - name: library
      emptyDir: {}
    # The folder and not the socket, which is made anew when the daemon restarts.
    - name: socket
      hostPath: {path: /run/rdmad, type: Directory}
