//! The kinds of Kubernetes objects that the daemon uses.

use kube::core::ApiResource;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    ConfigMap,
    Secret,
    Job,
    Deployment,
    LeaderWorkerSet,
    Service,
    Pod,
}

impl Kind {
    /// Returns the API group, version and plural by which objects of this kind are addressed.
    pub fn resource(self) -> ApiResource {
        let group = match self {
            Self::Job => "batch",
            Self::Deployment => "apps",
            Self::LeaderWorkerSet => "leaderworkerset.x-k8s.io",
            Self::ConfigMap | Self::Secret | Self::Service | Self::Pod => "",
        };
        ApiResource::from_gvk(&kube::core::GroupVersionKind::gvk(group, "v1", &self.to_string()))
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}
