//! Times, as they are recorded, shown and typed.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Milliseconds since 1970.
pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

pub fn rfc3339(milliseconds: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(milliseconds.max(0) as u64);
    humantime::format_rfc3339_seconds(time).to_string()
}

/// `90`, `90s`, `1m 30s`: a bare number counts seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or_else(|| "write a time such as 30s, 5m or 1h".into())
}
