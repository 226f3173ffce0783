apiVersion: v2
name: idemproxy
description: A reverse proxy that makes an existing API's writes safe to retry
version: 0.2.0
appVersion: 0.2.0
# For the sleep hook.
kubeVersion: ">=1.30.0-0"
