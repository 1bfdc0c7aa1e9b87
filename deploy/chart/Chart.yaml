apiVersion: v2
name: inline-csi
description: A CSI driver for pod-inline ephemeral volumes, whose pods terminate even after it is uninstalled
type: application
version: 0.1.0
appVersion: dev
# From 1.26 on, kubelet leaves fsGroup to the driver.
kubeVersion: ">=1.26.0-0"
keywords: [csi, ephemeral, storage]
