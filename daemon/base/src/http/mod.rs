//! The HTTP parts that the daemon and the replicas share.

mod body;
mod client;
mod connections;
mod dialect;
mod guard;
mod lines;
mod listener;
mod rejection;
mod server;
mod tls;

pub use self::body::{JSON_LINES, MAX_BODY_BYTES, is_event_stream, is_json_lines, read_body, read_chunks};
pub use self::client::{client, parse_http_url, without_tls};
pub use self::dialect::Dialect;
pub use self::guard::{AccessGuard, AccessOptions};
pub use self::lines::LineBuffer;
pub use self::listener::{PortListener, listen, open_port};
pub use self::rejection::{ErrorBody, Rejection};
pub use self::server::{serve, with_fallbacks};
pub use self::tls::{Tls, install_crypto_provider};
pub use crate::signals::ShutdownSignals;
