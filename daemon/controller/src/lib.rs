//! Makes every job build and serve what its spec asks for.
//!
//! [`source`] reads the specs, [`store`] records them in SQLite, and [`reconcile`] builds, releases and serves what
//! they ask for. [`routes`] tells the gateway where to send requests, and [`outbox`] notifies the outside world.

mod commit_status;
pub mod metrics;
pub mod outbox;
pub mod reconcile;
pub mod retention;
pub mod routes;
pub mod source;
pub mod store;
pub mod webhooks;
