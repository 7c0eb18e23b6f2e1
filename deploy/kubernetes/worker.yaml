apiVersion: apps/v1
kind: Deployment
metadata:
  name: lazybridge-worker
spec:
  replicas: 3
  selector:
    matchLabels: {app: lazybridge, component: worker}
  template:
    metadata:
      labels: {app: lazybridge, component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 660  # a model call may take ten minutes
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        # No liveness probe: a worker that is waiting for the store holds paid replies, and a restart would lose them.
        - name: worker
          image: lazybridge-worker:0.1.0
          args: [worker, "pipeline.py:brief"]
          envFrom:
            - secretRef: {name: lazybridge}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
