# `outlast watch` for a whole cluster, with its dashboard. Set the image, then: kubectl apply -f watch.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: outlast
  labels: {app.kubernetes.io/name: outlast-watch, app.kubernetes.io/component: access}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: outlast-watch
  namespace: outlast
  labels: {app.kubernetes.io/name: outlast-watch, app.kubernetes.io/component: access}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outlast-watch
  labels: {app.kubernetes.io/name: outlast-watch, app.kubernetes.io/component: access}
rules:
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: outlast-watch
  labels: {app.kubernetes.io/name: outlast-watch, app.kubernetes.io/component: access}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outlast-watch}
subjects:
  - {kind: ServiceAccount, name: outlast-watch, namespace: outlast}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: outlast-watch
  namespace: outlast
  labels: {app.kubernetes.io/name: outlast-watch}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 5Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outlast-watch
  namespace: outlast
  labels: {app.kubernetes.io/name: outlast-watch}
spec:
  # The history has one writer.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: outlast-watch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: outlast-watch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8643"}
    spec:
      serviceAccountName: outlast-watch
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: watch
          image: &image registry.example.com/outlast:latest
          command: [outlast, watch, "--metrics=0.0.0.0:8643"]
          workingDir: /history
          ports: [{name: metrics, containerPort: 8643}]
          resources: {requests: {cpu: 100m, memory: 300Mi}}
          volumeMounts: [{name: history, mountPath: /history}]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        # On the pod's loopback: kubectl port-forward -n outlast deployment/outlast-watch 8642
        - name: dashboard
          image: *image
          command: [outlast, dashboard]
          workingDir: /history
          resources: {requests: {cpu: 50m, memory: 200Mi}}
          volumeMounts: [{name: history, mountPath: /history, readOnly: true}]
          securityContext: *confined
      volumes:
        - {name: history, persistentVolumeClaim: {claimName: outlast-watch}}
---
apiVersion: v1
kind: Service
metadata:
  name: outlast-watch
  namespace: outlast
  labels: {app.kubernetes.io/name: outlast-watch}
spec:
  selector: {app.kubernetes.io/name: outlast-watch}
  ports: [{name: metrics, port: 8643, targetPort: metrics}]
