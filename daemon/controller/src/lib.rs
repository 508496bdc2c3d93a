//! Keeps every job true to its spec: sources, the reconciler, SQLite, notifications, routes, metrics and retention.

pub mod metrics;
pub mod outbox;
pub mod reconcile;
pub mod retention;
pub mod routes;
pub mod source;
pub mod store;
pub mod webhooks;
