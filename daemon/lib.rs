//! The daemon and its command line.
//!
//! Data flows one way: source → spec → plan → fetch → compile → gate → release → gateway.

mod api;
mod build;
mod child;
pub mod cli;
mod error;
mod gateway;
mod host;
mod http;
mod hub;
mod reconcile;
mod replica;
mod secrets;
mod source;
mod spec;
mod state;
mod store;
mod supervisor;
