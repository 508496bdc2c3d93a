//! The HTTP parts that the daemon and the replicas share.

mod body;
mod client;
mod connections;
mod guard;
mod lines;
mod listener;
mod rejection;
mod server;
mod tls;

pub use self::body::{is_event_stream, read_body, read_chunks};
pub use self::client::{client, parse_http_url, without_tls};
pub use self::guard::{AccessGuard, AccessOptions};
pub use self::lines::LineBuffer;
pub use self::listener::{PortListener, listen, open_port};
pub use self::rejection::{ErrorBody, Rejection, is_anthropic_route};
pub use self::server::{serve, with_fallbacks};
pub use self::tls::{Tls, install_crypto_provider};
pub use crate::signals::ShutdownSignals;
