# An API without the sidecar, and a Redis. Pipe it through `idemproxy inject`; see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - orders.yaml
  - redis.yaml

configMapGenerator:
  - name: orders
    files: [orders.py]
