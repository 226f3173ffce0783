apiVersion: v2
name: idemproxy
description: A reverse proxy that makes an existing API's writes safe to retry
version: 0.1.0
appVersion: 0.1.0
# For the sleep hook.
kubeVersion: ">=1.30.0-0"
