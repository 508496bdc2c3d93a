# All that the daemon may do, in its own namespace. An apply that creates an object needs `create` beside `patch`.
apiVersion: v1
kind: ServiceAccount
metadata: {name: enginery}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: enginery}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [enginery-owner]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [enginery-builds, enginery-replicas]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch, create, patch, delete]
  # Only for models that span nodes.
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: enginery}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: enginery}
subjects: [{kind: ServiceAccount, name: enginery}]
