//! The current time, and the text forms of times and durations.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Returns the current time in milliseconds since 1970.
pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
}

/// Formats milliseconds since 1970 as a UTC time, to the second.
pub fn rfc3339(milliseconds: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(milliseconds.max(0) as u64);
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Parses a duration such as `90s` or `1m 30s`. A bare number counts seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if let Ok(seconds) = text.parse()
        && let Ok(duration) = Duration::try_from_secs_f64(seconds)
    {
        return Ok(duration);
    }
    humantime::parse_duration(text).map_err(|_| "write a time such as 30s, 5m or 1h".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_seconds_or_has_units() {
        for text in ["90", "90.0", "90s", "1m 30s"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "-1", "NaN", "soon"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
