# A password from Vault, which rotates while the pod runs. It needs Vault's
# provider on the node. policy.yaml says what "db-credentials" is, and who may have it.
apiVersion: v1
kind: Pod
metadata:
  name: secrets
spec:
  volumes:
  - name: db
    csi:
      driver: inline.csi.internal
      readOnly: true
      volumeAttributes: {secrets: db-credentials, fileMode: "0440"}
  containers:
  - name: main
    image: busybox
    command:
    - sh
    - -c
    - |
      ls -lL /secrets
      trap exit TERM; sleep 86400 & wait
    volumeMounts:
    - {name: db, mountPath: /secrets}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    fsGroup: 2000 # lets this user read files of mode 0440
    seccompProfile: {type: RuntimeDefault}
