apiVersion: v1
kind: Service
metadata:
  name: orders
spec:
  selector:
    app.kubernetes.io/name: orders
  ports:
    - name: http
      port: 80
      # The proxy's port, by number: older clusters do not find a native sidecar's port by name.
      targetPort: 8080
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: orders
  template:
    metadata:
      labels:
        app.kubernetes.io/name: orders
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9901"
    spec:
      # 35 for the app's preStop, 10 for the app to exit, 35 for the proxy's last drain.
      terminationGracePeriodSeconds: 80
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}

      initContainers:
        - name: idemproxy
          image: idemproxy:0.1.0
          # Makes it a native sidecar: started before the app, and stopped after it.
          restartPolicy: Always
          env:
            # Not a flag, so that `idemproxy drain` and `idemproxy records` find the token too.
            - name: IDEMPROXY_CONFIG
              value: /etc/idemproxy/proxy.toml
            - name: ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: idemproxy, key: ADMIN_TOKEN}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: idemproxy, key: REDIS_PASSWORD}
          ports:
            - {name: proxy, containerPort: 8080}
            - {name: proxy-admin, containerPort: 9901}
          # Not /ready: that waits for the app, which is started only once this probe passes.
          startupProbe:
            httpGet: {path: /live, port: 9901}
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /ready, port: 9901}
            periodSeconds: 2
            timeoutSeconds: 2
          # Patient, since killing the proxy can leave its writes in flight unknown.
          livenessProbe:
            httpGet: {path: /live, port: 9901}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM comes only once the app has exited, which is too late to begin a drain.
            preStop:
              exec:
                command: [idemproxy, drain]
          # No CPU limit: throttling would delay every request, and the renewal of leases.
          resources:
            requests: {cpu: 100m, memory: 64Mi, ephemeral-storage: 1280Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: idemproxy-config, mountPath: /etc/idemproxy, readOnly: true}
            - {name: idemproxy-spool, mountPath: /tmp}

      containers:
        # It listens on loopback, so nothing outside the pod can go around the proxy.
        - name: app
          image: python:3.13-alpine
          command: [python, /app/orders.py]
          lifecycle:
            # The drain returns at once if nothing is in flight, and requests still arrive until
            # the pod is out of every load balancer: 5 s for that, then server.drain_timeout.
            preStop:
              sleep: {seconds: 35}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: app, mountPath: /app, readOnly: true}

      volumes:
        - name: idemproxy-config
          configMap: {name: idemproxy}
        # Above server.max_spool, so that the proxy refuses a body before the pod is evicted.
        - name: idemproxy-spool
          emptyDir: {sizeLimit: 1280Mi}
        - name: app
          configMap: {name: orders}
