# kubectl create secret generic vigil --from-literal=api-key=...
# kubectl apply -f deploy/kubernetes.yaml
# kubectl port-forward deployment/vigil 8001    # the status page
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vigil
spec:
  replicas: 1
  # A large model downloads and loads for longer than the default 10 minutes.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app.kubernetes.io/name: vigil
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vigil
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Longer than supervisor.drain_delay_s and supervisor.drain_s together.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: vigil
          image: vigil:0.2.0 # built from deploy/Dockerfile, and pushed to your registry
          args:
            - --conf=conf/epd.toml
            - --host=0.0.0.0
            - --set=log.format=json
            - --set=log.incident_dir=/cache/incidents
            # Requests keep arriving until every proxy has heard that the pod is ending.
            - --set=supervisor.drain_delay_s=10
          env:
            - name: VIGIL_API_KEY
              valueFrom:
                secretKeyRef: {name: vigil, key: api-key}
          ports:
            - {name: api, containerPort: 8000}
          # /health holds through loading and workers' restarts, so the tree is left to heal.
          startupProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /ready, port: api}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits:
              memory: 8Gi
              # huawei.com/Ascend910: 3
              # nvidia.com/gpu: 3
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - name: cache
          emptyDir: {} # a PersistentVolumeClaim keeps the model and the incidents past the pod
---
apiVersion: v1
kind: Service
metadata:
  name: vigil
spec:
  selector:
    app.kubernetes.io/name: vigil
  ports:
    - {name: api, port: 8000, targetPort: api}
