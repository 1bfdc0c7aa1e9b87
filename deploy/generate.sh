#!/usr/bin/env bash
# Writes install.yaml from the chart. With --check, fails if it is out of date.
set -euo pipefail
cd "$(dirname "$0")"
PATH=$PATH:${ONENODE_TOOLS:-/var/tmp/onenode-tools}/bin # where `tests/onenode install` puts helm

render() {
  echo "# Generated from deploy/chart by deploy/generate.sh; do not edit."
  # Versions of helm differ in the blank lines between documents.
  helm template inline-csi chart --namespace kube-system --kube-version 1.30.0 | sed '/^$/d'
}

manifest=$(render)
case ${1:-} in
"") echo "$manifest" >install.yaml ;;
--check) diff -u install.yaml - <<<"$manifest" || { echo "deploy/install.yaml is out of date: run deploy/generate.sh" >&2; exit 1; } ;;
*) echo "usage: $0 [--check]" >&2; exit 2 ;;
esac
