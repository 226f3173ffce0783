# Adds idemproxy to a Deployment that you already have. orders.yaml gives the reasons.
#   kubectl patch deployment NAME --patch-file add-sidecar.yaml
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9901"}  # drop if your app has these
    spec:
      terminationGracePeriodSeconds: 80
      containers:
        - name: app  # change to your container's name
          lifecycle: {preStop: {sleep: {seconds: 35}}}
      initContainers:
        - name: idemproxy
          image: idemproxy:0.1.0  # change to the image that you built
          restartPolicy: Always
          env: [{name: IDEMPROXY_CONFIG, value: /etc/idemproxy/proxy.toml}]
          envFrom: [{secretRef: {name: idemproxy}}]
          ports: [{name: proxy, containerPort: 8080}, {name: proxy-admin, containerPort: 9901}]
          startupProbe: {httpGet: {path: /live, port: 9901}, periodSeconds: 1, failureThreshold: 30}
          readinessProbe: {httpGet: {path: /ready, port: 9901}, periodSeconds: 2, timeoutSeconds: 2}
          lifecycle: {preStop: {exec: {command: [idemproxy, drain]}}}
          resources:
            requests: {cpu: 100m, memory: 64Mi, ephemeral-storage: 1280Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: idemproxy-config, mountPath: /etc/idemproxy, readOnly: true}
            - {name: idemproxy-spool, mountPath: /tmp}
      volumes:
        - {name: idemproxy-config, configMap: {name: idemproxy}}
        - {name: idemproxy-spool, emptyDir: {sizeLimit: 1280Mi}}
