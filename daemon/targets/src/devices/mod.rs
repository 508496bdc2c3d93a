//! Devices: those that a plan knows by name, those that this host has, and the leases by which processes share them.

mod catalog;
mod discovery;
mod lease;
mod ranks;

pub use self::catalog::{Device, DeviceCatalog};
pub use self::discovery::{gpus, visibility_variable, visible_device_names};
pub use self::lease::{DeviceLease, Sharing};
pub use self::ranks::{free_port, open_devices, serve_rank};
