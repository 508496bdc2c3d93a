//! Requests to Kubernetes' API server, each with a time-out, and what their failures mean.

use std::time::Duration;

use enginery_base::error::{Error, ErrorClass, Result, root_cause};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::kind::Kind;
use super::labels::MANAGER;
use super::object::Object;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A client for one namespace.
pub struct ApiClient {
    client: Client,
    pub namespace: String,
}

impl ApiClient {
    /// Finds the cluster as kubectl does, or by the service account of the daemon's pod.
    pub async fn connect(namespace: Option<String>) -> Result<Self> {
        enginery_base::http::install_crypto_provider();
        let config = kube::Config::infer().await.map_err(|cause| no_cluster_error(&cause))?;
        let namespace = namespace.unwrap_or_else(|| config.default_namespace.clone());
        let client = Client::try_from(config).map_err(|cause| no_cluster_error(&cause))?;
        Ok(Self { client, namespace })
    }

    pub fn resource(&self, kind: Kind) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &self.namespace, &kind.resource())
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Option<DynamicObject>> {
        with_timeout(self.resource(kind).get_opt(name)).await
    }

    /// Creates or updates an object by a server-side apply, and returns its uid.
    pub async fn apply(&self, kind: Kind, object: &Value) -> Result<String> {
        let parameters = PatchParams::apply(MANAGER).force();
        let applied =
            with_timeout(self.resource(kind).patch(name_of(object), &parameters, &Patch::Apply(object)))
                .await?;
        Ok(applied.metadata.uid.unwrap_or_default())
    }

    /// Replaces an object's whole spec. Unlike an apply, this also removes the fields that others have added.
    pub async fn replace_spec(&self, kind: Kind, object: &Value) -> Result<()> {
        let operations = json!([{ "op": "replace", "path": "/spec", "value": object["spec"] }]);
        let patch = Patch::<()>::Json(serde_json::from_value(operations).expect("it is a JSON patch"));
        let parameters = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        with_timeout(self.resource(kind).patch(name_of(object), &parameters, &patch)).await?;
        Ok(())
    }

    /// Deletes this very object with all that it owns, and never a later one of the same name.
    pub async fn delete(&self, kind: Kind, object: &Object) -> Result<()> {
        let same_uid = Preconditions { uid: object.meta.uid.clone(), resource_version: None };
        let parameters = DeleteParams::background().preconditions(same_uid);
        let deletion = async {
            match self.resource(kind).delete(object.name(), &parameters).await {
                Ok(_) => Ok(()),
                // The object is gone already, or another has its name.
                Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(()),
                Err(cause) => Err(cause),
            }
        };
        with_timeout(deletion).await
    }
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(outcome) => outcome.map_err(request_error),
        Err(_) => Err(timeout_error()),
    }
}

fn no_cluster_error(cause: &(dyn std::error::Error + 'static)) -> Error {
    Error::usage(
        format!("no cluster can be used: {}", root_cause(cause)),
        "run the daemon in a pod, or name a kubeconfig in KUBECONFIG",
    )
}

/// Gives a failed request its class and its hint.
pub fn request_error(cause: kube::Error) -> Error {
    let kube::Error::Api(status) = &cause else {
        return unreachable_error(&root_cause(&cause));
    };
    let (class, hint) = match status.code {
        403 if status.message.contains("quota") => (ErrorClass::Wait, "raise the namespace's ResourceQuota"),
        401 | 403 => {
            (ErrorClass::Denied, "give the daemon the Role in deploy/kubernetes/rbac.yaml, in this namespace")
        }
        404 => (ErrorClass::Denied, "create the namespace, or name another with --namespace"),
        400 | 422 => (ErrorClass::Denied, "correct `pods` in the daemon's config"),
        _ => return unreachable_error(&status.message),
    };
    Error::new(class, format!("Kubernetes refuses: {:.1000}", status.message), hint)
}

pub fn unreachable_error(cause: &str) -> Error {
    Error::new(
        ErrorClass::Unreachable,
        format!("Kubernetes cannot be asked: {cause:.500}"),
        "check its API server, and the network between it and the daemon",
    )
}

pub fn timeout_error() -> Error {
    unreachable_error("no answer came in time")
}
