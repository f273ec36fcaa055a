apiVersion: apps/v1
kind: Deployment
metadata:
  name: model-monitor
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  replicas: 3
  # Once a worker starts with other models, experiments or topics, the old ones stand by. So all the new ones start
  # together, or the first would have to hold every shard. None of the old ones goes until a new one is ready.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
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
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: TMPDIR, value: /scratch}
          ports:
            - {name: http, containerPort: 8077}
          # The port opens before the shards are loaded.
          startupProbe:
            httpGet: {path: /-/healthy, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          # Never /-/ready: an old worker that was restarted for standing by would put its settings in force again.
          livenessProbe:
            httpGet: {path: /-/healthy, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Time for the Service to stop sending requests here.
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          # Memory grows with the ids that are remembered: set a limit once you have seen it level off.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/model-monitor, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - name: config
          configMap: {name: model-monitor}
        - name: scratch
          emptyDir: {}
