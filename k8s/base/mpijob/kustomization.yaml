resources:
  - mpijob.yaml
