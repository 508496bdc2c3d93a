//! The executor that has Kubernetes run builds and replicas.
//!
//! A build request goes to its pod through the artifact store, and the build's result, called a delivery, comes back the
//! same way. The daemon keeps only an engine's manifest. What it knows of the cluster comes from watches, so it calls the
//! API server only to change something.

mod api;
mod build_plan;
mod build_request;
mod builds;
mod cluster;
mod cluster_config;
mod delivery;
pub mod inside;
mod kind;
mod labels;
mod logs;
mod members;
mod mirror;
mod object;
mod objects;
mod pod_config;
mod pod_status;
mod pod_template;
mod render;
mod replicas;
mod secrets;
mod sweep;

pub use self::cluster::Cluster;
pub use self::cluster_config::ClusterConfig;
pub use self::pod_config::PodConfigs;
pub use self::render::render;
