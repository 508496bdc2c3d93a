//! The kinds of process that a build can run in.

#[derive(Clone, Copy, PartialEq)]
pub enum BuildSetting {
    /// A command of the CLI.
    Command,
    /// The daemon, which then serves the engine on the same host.
    Daemon,
    /// A Kubernetes pod. Its state folder starts empty, and earlier engines are in the artifact store.
    Pod,
    /// A pod that builds an engine which needs several nodes to run.
    MultiNodePod,
}
