//! Replicas as the gateway sees them, and the memory budget that they share.

mod budget;
mod pool;
mod replica;
mod sockets;

pub use self::budget::{MemoryBudget, MemoryLease};
pub use self::pool::{Assignment, ReplicaPool};
pub use self::replica::{Replica, ReplicaListener};
pub use self::sockets::sweep_sockets;
