apiVersion: apps/v1
kind: Deployment
metadata:
  name: phonoprint
  labels: {app.kubernetes.io/name: phonoprint}
spec:
  replicas: 2
  progressDeadlineSeconds: 900  # a new pod compiles before it is ready
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: phonoprint}
  template:
    metadata:
      labels: {app.kubernetes.io/name: phonoprint}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # their PHONOPRINT_* variables could be read as settings
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: phonoprint}
      containers:
        - name: phonoprint
          image: phonoprint
          args: [serve]
          envFrom:
            - configMapRef: {name: phonoprint}
          env:
            - {name: PHONOPRINT_BROKER_FILE, value: /run/secrets/phonoprint/service.url}
            - {name: PHONOPRINT_STORE_FILE, value: /run/secrets/phonoprint/store.url}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            failureThreshold: 120
          # Not /readyz: a restart repairs neither the broker nor the store.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /run/secrets/phonoprint, readOnly: true}
            - {name: kernels, mountPath: /var/cache/phonoprint}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: phonoprint, defaultMode: 0440}
        - name: kernels
          emptyDir: {}
        - name: tmp
          emptyDir: {medium: Memory}  # enrollment speech copied here is never written to disk
