apiVersion: apps/v1
kind: Deployment
metadata:
  name: lazybridge-flower
spec:
  replicas: 1
  selector:
    matchLabels: {app: lazybridge, component: flower}
  template:
    metadata:
      labels: {app: lazybridge, component: flower}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: flower
          image: lazybridge-worker:0.1.0
          args: [flower, --address, 0.0.0.0, --port, "5555"]
          env:  # not the providers' keys
            - name: LAZYBRIDGE_BROKER_URL
              valueFrom: {secretKeyRef: {name: lazybridge, key: LAZYBRIDGE_BROKER_URL}}
            - name: LAZYBRIDGE_STORE_URL
              valueFrom: {secretKeyRef: {name: lazybridge, key: LAZYBRIDGE_STORE_URL}}
            - name: LAZYBRIDGE_FLOWER_AUTH
              valueFrom: {secretKeyRef: {name: lazybridge, key: LAZYBRIDGE_FLOWER_AUTH}}
          ports:
            - {name: http, containerPort: 5555}
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: lazybridge-flower
spec:
  selector: {app: lazybridge, component: flower}
  ports:
    - {port: 5555, targetPort: http}
