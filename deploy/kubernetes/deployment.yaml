apiVersion: apps/v1
kind: Deployment
metadata:
  name: model-monitor
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  # One daemon owns the state, and a second is refused, so the old pod must go before the new one comes.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: monitor
          image: model-monitor
          args: [run, /etc/model-monitor/monitor.yml]
          envFrom:
            - secretRef: {name: model-monitor}
          ports:
            - {name: http, containerPort: 8077}
          # The port opens once the state is loaded, which takes longer the more ids it has.
          startupProbe:
            httpGet: {path: /-/healthy, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /-/healthy, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
            timeoutSeconds: 10
          # Memory grows with the ids that are remembered: set a limit once you have seen it level off.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/model-monitor, readOnly: true}
            - {name: state, mountPath: /var/lib/model-monitor}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: model-monitor}
        - name: state
          persistentVolumeClaim: {claimName: model-monitor}
        - name: scratch
          emptyDir: {}
