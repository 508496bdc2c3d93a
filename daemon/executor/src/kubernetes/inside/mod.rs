//! What runs inside the pods: `enginery build --order`, and `enginery serve` on what such a build has delivered.

mod build;
mod config;
mod serve;
mod termination;

pub use self::build::run_build;
pub use self::config::{GROUP_HEADER, REPLICA_CONFIG_VARIABLE, REPLY_STATS_ROUTE, ReplicaConfig};
pub use self::serve::load_replica;
pub use self::termination::{TERMINATION_LOG_VARIABLE, write_termination_message};
