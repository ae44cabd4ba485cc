# TensorFlow Serving on the versions in a bucket, which `tfbert sync` copies to the pod's own disk: once before the
# server starts, and from then on beside it. Put your bucket's name in place of my-bucket.
resources:
  - ../serving
patches:
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/serviceAccountName, value: tfbert}
      - {op: replace, path: /spec/template/spec/volumes/0, value: {name: data, emptyDir: {sizeLimit: 10Gi}}}
      - op: add
        path: /spec/template/spec/initContainers
        value:
          - name: first-sync
            image: tfbert:cpu
            command: [tini, --, tfbert]
            args: [sync, "s3://my-bucket/serving/bert", --output, /data/serving/bert]
            envFrom: [{secretRef: {name: tfbert-bucket, optional: true}}]
            resources: {limits: {cpu: 500m, memory: 1Gi}}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            volumeMounts: [{name: data, mountPath: /data}]
      - op: add
        path: /spec/template/spec/containers/-
        value:
          name: sync
          image: tfbert:cpu
          command: [tini, --, tfbert]
          args: [sync, "s3://my-bucket/serving/bert", --output, /data/serving/bert, --watch]
          envFrom: [{secretRef: {name: tfbert-bucket, optional: true}}]
          resources: {limits: {cpu: 500m, memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}]
