# For Prometheus only: calls come through the broker.
apiVersion: v1
kind: Service
metadata:
  name: phonoprint
  labels: {app.kubernetes.io/name: phonoprint}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # an unready pod must still be scraped
  selector: {app.kubernetes.io/name: phonoprint}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
