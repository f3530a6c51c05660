# A flight recorder on every GPU node. Captures go to /var/lib/ingero on the node.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ingero-record
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app: ingero-record
  template:
    metadata:
      labels:
        app: ingero-record
    spec:
      hostPID: true
      automountServiceAccountToken: false
      # Gives the pod NVML without taking a GPU from the scheduler.
      runtimeClassName: nvidia
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: recorder
          image: ingero-record:0.1.0 # Build it from the Containerfile, and name your registry here.
          args: [--quiet, -o, /captures/, --max-size, 1GiB]
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
            - { name: NVIDIA_DRIVER_CAPABILITIES, value: utility }
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 512Mi }
          securityContext:
            # Kubernetes gives added capabilities only to user 0.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # Before Linux 6.10, add SYS_ADMIN if `ingero-record check` asks for it.
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH]
            # The default profile lets a container read only processes under that same profile.
            appArmorProfile: { type: Unconfined }
          volumeMounts:
            - { name: captures, mountPath: /captures }
      volumes:
        - name: captures
          hostPath: { path: /var/lib/ingero, type: DirectoryOrCreate }
