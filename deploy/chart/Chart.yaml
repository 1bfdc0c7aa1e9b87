apiVersion: v2
name: inline-csi
description: A CSI driver for pod-inline ephemeral volumes, whose pods terminate even after it is uninstalled
type: application
version: 0.1.0
appVersion: dev
# The oldest that passes the tests; see docs/install.md.
kubeVersion: ">=1.29.0-0"
keywords: [csi, ephemeral, storage]
