# One durable Redis. While it restarts, guarded writes get 503 and other traffic goes on.
apiVersion: v1
kind: Service
metadata:
  name: idemproxy-redis
spec:
  selector:
    app.kubernetes.io/name: idemproxy-redis
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: idemproxy-redis
spec:
  serviceName: idemproxy-redis
  # A second one would not be a replica, but a separate store behind the same name.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: idemproxy-redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: idemproxy-redis
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-alpine
          command: [redis-server]
          args: [
            --dir, /data,
            --requirepass, $(REDIS_PASSWORD),
            # A claim is on disk before its write is sent.
            --appendonly, "yes",
            --appendfsync, always,
            # An evicted record would let its write run again; a full Redis must refuse.
            --maxmemory-policy, noeviction,
            # Half of the memory limit, since rewriting the log forks the process.
            --maxmemory, 512mb,
          ]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: idemproxy, key: REDIS_PASSWORD}
          ports:
            - {name: redis, containerPort: 6379}
          # The port is open while the log is still loading, so ask for an answer.
          readinessProbe:
            exec:
              command: [sh, -c, 'REDISCLI_AUTH="$REDIS_PASSWORD" redis-cli ping | grep -q PONG']
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
