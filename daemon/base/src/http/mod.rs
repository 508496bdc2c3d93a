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

pub use self::body::{is_event_stream, read_body, read_parts};
pub use self::client::{client, web_url, without_tls};
pub use self::guard::{Access, Guard};
pub use self::lines::Lines;
pub use self::listener::{listen, open_port};
pub use self::rejection::{ErrorBody, Rejection, is_anthropic};
pub use self::server::{serve, with_fallbacks};
pub use self::tls::{Tls, install_cryptography};
pub use crate::signals::Signals;
