apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: phonoprint
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: phonoprint}
