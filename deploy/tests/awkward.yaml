# YAML that a careless rewrite would change, and an app that has its own grace period and metrics.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Service
    metadata: {name: ledger}
    spec:
      selector: &labels {app: ledger, version: "1.10"}
      ports: [{port: 3000}]
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: ledger}
    spec:
      replicas: 3
      selector: {matchLabels: *labels}
      template:
        metadata:
          labels: {tier: back, <<: [*labels, {version: other, tier: front}]}
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9901"}
        spec:
          terminationGracePeriodSeconds: 300
          enableServiceLinks: no
          securityContext: {runAsNonRoot: yes, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: app
              image: ledger:1
              args: ["yes", 'on', "0644", "", "~", !!str 1e3, "é\t\u2028", 2001-01-01]
              command:
                - >
                  folded
                  text
                - |+
                  kept

              ports: [{name: web, containerPort: 3000}, {name: metrics, containerPort: 9901}]
              livenessProbe: {httpGet: {port: web}}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumes:
            - {name: keys, secret: {secretName: keys, defaultMode: 0440}}
---
