# One Redis and one PostgreSQL. Leave this file out if the two URLs name servers that you already have.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lazybridge-redis
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: lazybridge, component: redis}
  template:
    metadata:
      labels: {app: lazybridge, component: redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        # It saves nothing: the store refills an empty broker.
        - name: redis
          image: redis:7
          args: [redis-server, --save, "", --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: lazybridge, key: REDIS_PASSWORD}}
          readinessProbe:
            exec: {command: [redis-cli, -e, ping]}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: lazybridge-redis
spec:
  selector: {app: lazybridge, component: redis}
  ports:
    - {port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lazybridge-postgres
spec:
  replicas: 1
  serviceName: lazybridge-postgres
  selector:
    matchLabels: {app: lazybridge, component: postgres}
  template:
    metadata:
      labels: {app: lazybridge, component: postgres}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:15
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/store}
            - {name: POSTGRES_USER, value: lazybridge}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: lazybridge, key: POSTGRES_PASSWORD}}
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, lazybridge]}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata: {name: store}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: lazybridge-postgres
spec:
  clusterIP: None
  selector: {app: lazybridge, component: postgres}
  ports:
    - {port: 5432}
