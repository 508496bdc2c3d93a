//! Where builds and replicas run: on this machine, or in Kubernetes.

mod interface;
pub mod kubernetes;
mod local;
pub mod supervisor;

pub use self::interface::{Builds, Executor, JobId, ReplicaSet, Replicas, Start};
pub use self::local::Local;
