apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: phonoprint
resources: [namespace.yaml, deployment.yaml, service.yaml, disruption-budget.yaml]
images:
  - name: phonoprint
    newName: registry.example.com/phonoprint  # where you pushed the image
    newTag: 0.1.0
configMapGenerator:  # a change of settings gives the map a new name, which replaces the pods
  - name: phonoprint
    literals:
      - PHONOPRINT_PARTITIONS=8
      - PHONOPRINT_PHONE_WORKERS=1
