//! What runs inside the pods: `enginery build --order`, and `enginery serve` on what such a build has delivered.

mod build;
mod config;
mod serve;
mod termination;

pub use self::build::build;
pub use self::config::{GROUP_HEADER, POST, REPLY_STATS_ROUTE, ReplicaConfig};
pub use self::serve::open;
pub use self::termination::{TERMINATION_LOG_VARIABLE, leave};
