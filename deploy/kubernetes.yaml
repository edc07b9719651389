# This runs two replicas with a GPU each. docs/deploy.md explains the image, the Secret and the claim.
apiVersion: v1
kind: ConfigMap
metadata:
  name: appliance
data:
  prod.toml: |
    [model]
    source = "/var/lib/appliance/model"
    names = ["prod"]
    verify = true

    [server]
    # The Service and the probes connect to the pod's address. This is plain HTTP that any pod can
    # reach: set tls_cert and tls_key, or end TLS in a mesh or an ingress.
    host = "0.0.0.0"
    port = 8000
    drain_seconds = 120

    [auth]
    keys_file = "/run/secrets/appliance/keys"

    [engine]
    device = "cuda"

    [responses]
    store_path = "/var/lib/appliance/store/responses.db"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: appliance
spec:
  replicas: 2
  # This covers the old pod's grace period, the image's download and the startup probe.
  progressDeadlineSeconds: 2700
  strategy:
    # A surge would need a spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: appliance}
  template:
    metadata:
      labels: {app.kubernetes.io/name: appliance}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # This covers the preStop wait, server.drain_seconds and the exit.
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: appliance
          image: registry.example.com/appliance:0.3.0
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # The offload tier takes 40% of what this memory limit leaves.
            requests: {cpu: "4", memory: 96Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1
          # The server restarts its own engine, so this allows a load as long as a start does.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          lifecycle:
            # The server keeps serving while the pod's removal reaches every proxy.
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: config, mountPath: /etc/appliance, readOnly: true}
            - {name: keys, mountPath: /run/secrets/appliance, readOnly: true}
            - {name: model, mountPath: /var/lib/appliance/model, readOnly: true}
            - {name: runtime, mountPath: /run/appliance}
            - {name: store, mountPath: /var/lib/appliance/store}
      volumes:
        - name: config
          configMap: {name: appliance}
        - name: keys
          secret: {secretName: appliance-keys, defaultMode: 288} # 0440
        - name: model
          persistentVolumeClaim: {claimName: appliance-model, readOnly: true}
        - name: runtime
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
        # This outlives the container, but not the pod. docs/deploy.md says how to give it a claim.
        - name: store
          emptyDir: {sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: appliance
spec:
  selector: {app.kubernetes.io/name: appliance}
  # This keeps a client on the replica that has its cached prefixes and stored responses.
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP: {timeoutSeconds: 86400} # as long as a response is stored; the default is 3 hours
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: appliance
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: appliance}
---
# The server makes no outbound connection, so it is allowed none.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: appliance
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: appliance}
  policyTypes: [Egress]
