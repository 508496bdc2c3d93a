apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: enginery-state}
spec:
  # SQLite needs a block device, not a network file system.
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: enginery}
spec:
  # One daemon has the state folder at a time.
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: enginery}}
  template:
    metadata: {labels: {app.kubernetes.io/name: enginery}}
    spec:
      serviceAccountName: enginery
      enableServiceLinks: false
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: enginery
          image: enginery
          command: [enginery]
          args: [run, --config, /etc/enginery/enginery.yaml]
          env: [{name: HOME, value: /state}]
          envFrom: [{secretRef: {name: enginery}}]
          ports: [{name: http, containerPort: 8642}]
          # /readyz fails until a model is served, which would hide the status page too.
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: config, mountPath: /etc/enginery}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: enginery-state}}
        - {name: config, configMap: {name: enginery}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: enginery}
spec:
  selector: {app.kubernetes.io/name: enginery}
  ports: [{name: http, port: 8642, targetPort: http}]
