//! `/metrics`, for Prometheus. Counters and histograms run from the daemon's start, and gauges are read at the scrape.

pub mod counters;
mod gauges;

pub use self::gauges::{CONTENT_TYPE, scrape};
