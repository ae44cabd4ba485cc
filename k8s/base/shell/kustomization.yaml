resources:
  - pod.yaml
