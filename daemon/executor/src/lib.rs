//! Where builds and replicas run: on this machine, or in Kubernetes.

mod interface;
pub mod kubernetes;
mod local;
pub mod supervisor;

pub use self::interface::{BuildRunner, Executor, JobId, ReplicaRunner, ReplicaSet, StartRequest};
pub use self::local::LocalExecutor;
