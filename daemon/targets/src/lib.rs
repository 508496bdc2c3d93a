//! The devices that engines run on, and the vendors' tools.

pub mod devices;
pub mod network;
pub mod tools;
