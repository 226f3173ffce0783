# A Deployment without the sidecar, to which deploy/check applies add-sidecar.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: existing
spec:
  selector:
    matchLabels: {app: existing}
  template:
    metadata:
      labels: {app: existing}
    spec:
      containers:
        - name: app
          image: existing:1
