//! The daemon and its command line.
//!
//! Data flows one way: source → spec → plan → fetch → compile → gate → release → gateway.

mod api;
mod artifacts;
mod build;
mod child;
mod claims;
pub mod cli;
mod crash;
mod devices;
mod error;
mod executor;
mod gateway;
mod hooks;
mod host;
mod http;
mod hub;
mod kubernetes;
mod logging;
mod metrics;
mod outbox;
mod reconcile;
mod replica;
mod retention;
mod secrets;
mod source;
mod spec;
mod state;
mod store;
mod supervisor;
mod tools;
mod web;
