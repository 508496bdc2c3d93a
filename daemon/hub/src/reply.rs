//! Reads the headers and bodies of the Hub's replies. No body is read without a limit.

use std::time::{Duration, SystemTime};

use enginery_base::error::{Error, ErrorClass, Result, root_cause};
use reqwest::header::HeaderMap;
use reqwest::{Response, StatusCode};
use serde::de::DeserializeOwned;

use crate::errors::unreadable_reply;

pub const MAX_JSON_BYTES: usize = 32 << 20;

pub fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Reads the first `limit` bytes of the body, or all of it if it is shorter.
pub async fn read_body(mut reply: Response, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < limit {
        let Some(chunk) = reply.chunk().await.map_err(body_broke_off)? else { break };
        bytes.extend(chunk);
    }
    bytes.truncate(limit);
    Ok(bytes)
}

/// `request` names the request in the error message.
pub async fn read_json<T: DeserializeOwned>(reply: Response, request: &str) -> Result<T> {
    let body = read_body(reply, MAX_JSON_BYTES).await?;
    serde_json::from_slice(&body).map_err(|_| unreadable_reply(request))
}

/// Says why a request failed. The URL is left out, because those of downloads are signed.
pub fn describe_network_error(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "no data came within the time limit".into();
    }
    root_cause(&error.without_url())
}

pub fn body_broke_off(error: reqwest::Error) -> Error {
    let message = format!("the Hub's reply broke off: {}", describe_network_error(error));
    let hint = "if this repeats, check the network; HF_HUB_DOWNLOAD_TIMEOUT sets the time limit";
    Error::new(ErrorClass::Unreachable, message, hint)
}

/// How long the Hub asks us to wait before the next request, if it says so.
pub fn requested_delay(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    if let Some(retry_after) = header_text(headers, "retry-after") {
        return parse_delay(retry_after);
    }
    // Every reply says when the quota renews, but only a 429 has to wait for that.
    if status != StatusCode::TOO_MANY_REQUESTS {
        return None;
    }
    let quota = header_text(headers, "ratelimit")?;
    let time_to_renewal = quota.split(';').find_map(|field| field.trim().strip_prefix("t="))?;
    parse_delay(time_to_renewal)
}

/// Parses a number of seconds, or the HTTP date at which the delay ends.
fn parse_delay(text: &str) -> Option<Duration> {
    let text = text.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let end = httpdate::parse_http_date(text).ok()?;
    let remaining = end.duration_since(SystemTime::now()).ok()?;
    // The fraction of a second is rounded up, so that the next request is not early.
    Some(Duration::from_secs(remaining.as_secs() + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rate_limited_request_waits_for_the_quota() {
        let mut headers = HeaderMap::new();
        headers.insert("ratelimit", r#""api";r=0;t=189"#.parse().unwrap());
        assert_eq!(requested_delay(StatusCode::TOO_MANY_REQUESTS, &headers), Some(Duration::from_secs(189)));
        assert_eq!(requested_delay(StatusCode::SERVICE_UNAVAILABLE, &headers), None);

        headers.insert("retry-after", "7".parse().unwrap());
        assert_eq!(requested_delay(StatusCode::TOO_MANY_REQUESTS, &headers), Some(Duration::from_secs(7)));
    }
}
