//! Replicas as the gateway sees them, and the memory budget that they share.

mod budget;
mod pool;
mod replica;
mod sockets;

pub use self::budget::{Budget, Lease};
pub use self::pool::{Pool, Seat};
pub use self::replica::{Owner, Replica};
pub use self::sockets::sweep_sockets;
