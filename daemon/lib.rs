//! The daemon and its command line.
//!
//! Data flows one way: source → spec → plan → fetch → compile → gate → release → gateway.

mod api;
mod artifacts;
mod build;
mod child;
pub mod cli;
mod clock;
mod devices;
mod error;
mod executor;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod gateway;
mod hooks;
mod host;
mod http;
mod hub;
mod kubernetes;
mod logging;
mod network;
mod outbox;
mod reconcile;
mod replica;
mod secrets;
mod source;
mod spec;
mod state;
mod store;
mod supervisor;
mod text;
mod tools;
mod web;
