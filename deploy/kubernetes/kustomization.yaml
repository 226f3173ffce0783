# Needs Kubernetes 1.30 or later, and the Secret `idemproxy`. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - orders.yaml
  - redis.yaml

# A generated name ends in a hash of the content, so an edit rolls the pods.
configMapGenerator:
  - name: idemproxy
    files: [proxy.toml]
  - name: orders
    files: [orders.py]

# No image is published. Build deploy/Dockerfile, and put the name that you gave it here.
images:
  - name: idemproxy
    newName: idemproxy
    newTag: 0.1.0
