# Workers, a gateway in front of them, and an autoscaler. docs/fleet.md says what to fill in and create first.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollq-worker
spec:
  # There is no `replicas`, because every `kubectl apply` would then undo the autoscaler's choice.
  strategy: {type: Recreate}  # Workers of two releases do not share a queue.
  selector:
    matchLabels: {app: rollq-worker}
  template:
    metadata:
      labels: {app: rollq-worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9400"}
    spec:
      enableServiceLinks: false  # Their variables would begin with ROLLQ_, as rollq's settings do.
      terminationGracePeriodSeconds: 45  # The handover may take 20 s after --grace.
      containers:
        - name: worker
          image: YOUR_IMAGE
          args: [--model, YOUR_MODEL, --grace, "20", --weights-dir, /weights, --metrics, "0.0.0.0:9400"]
          env:
            - name: ROLLQ_REDIS
              valueFrom:
                secretKeyRef: {name: rollq, key: redis-url}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: rollq, key: hf-token, optional: true}
          ports:
            - {name: metrics, containerPort: 9400}
          resources:
            limits: {nvidia.com/gpu: 1}
          # /healthz answers while the engine starts, and the worker limits that time itself with --load-timeout.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: node, mountPath: /weights, subPath: weights}
            - {name: node, mountPath: /root/.cache, subPath: cache}
            - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        # A node's pods share their downloads and what vLLM has compiled.
        - name: node
          hostPath: {path: /var/cache/rollq, type: DirectoryOrCreate}
        - name: checkpoints
          persistentVolumeClaim: {claimName: rollq-checkpoints, readOnly: true}
---
# The trainer mounts this at /checkpoints too, and publishes its weights there.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollq-checkpoints
spec:
  accessModes: [ReadWriteMany]
  storageClassName: YOUR_STORAGE_CLASS
  resources:
    requests: {storage: 500Gi}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: rollq-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: rollq-worker}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        # Every pod reports the same number and the autoscaler adds series up, so the adapter must serve their max.
        metric:
          name: rollq_queue_wanted_workers
          selector:
            matchLabels: {queue: default}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    # The queue may be empty during a training step, and an engine takes minutes to start.
    scaleDown: {stabilizationWindowSeconds: 900}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollq-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: rollq-gateway}
  template:
    metadata:
      labels: {app: rollq-gateway}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 620  # This covers the sleep below, and then --timeout for the requests in flight.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: rollq-gateway}
      containers:
        - name: gateway
          image: YOUR_IMAGE
          command: [rollq, gateway]
          args: [--host, 0.0.0.0, --port, "8000", --timeout, "600"]
          env:
            - name: ROLLQ_REDIS
              valueFrom:
                secretKeyRef: {name: rollq, key: redis-url}
            - name: ROLLQ_API_KEY
              valueFrom:
                secretKeyRef: {name: rollq, key: api-key}
            # vLLM's image would otherwise be given all the GPUs of a node that has some.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          # The gateway stops listening at SIGTERM, so the Service must have dropped it by then.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: rollq-gateway
spec:
  selector: {app: rollq-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Draining nodes leaves one gateway up. Workers need no budget, because their jobs wait in Redis.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rollq-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: rollq-gateway}
