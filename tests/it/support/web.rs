//! A blocking HTTP client.

use std::sync::LazyLock;

use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder, Response};
use tokio::runtime::Runtime;

use super::{PATIENCE, Value, assert_has, json, text};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[derive(Clone)]
pub struct Web {
    pub url: String,
    client: Client,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

/// The data of server-sent events, up to `[DONE]`.
pub struct Stream {
    response: Response,
    pending: Vec<u8>,
}

impl Web {
    pub fn new(url: &str) -> Self {
        Self::waiting(url, PATIENCE)
    }

    /// For a reply that comes only once a hang has been found.
    pub fn patient(url: &str) -> Self {
        Self::waiting(url, 3 * PATIENCE)
    }

    fn waiting(url: &str, patience: std::time::Duration) -> Self {
        #[expect(deprecated, reason = "it is the provider that the daemon is built with")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder().no_proxy().tls_certs_only([]).read_timeout(patience).build().unwrap();
        Self { url: url.into(), client, headers: Vec::new() }
    }

    pub fn with(&self, header: &str, value: &str) -> Self {
        Self { headers: [self.headers.clone(), vec![(header.into(), value.into())]].concat(), ..self.clone() }
    }

    pub fn with_key(&self, key: &str) -> Self {
        self.with("authorization", &format!("Bearer {key}"))
    }

    pub fn send(&self, method: Method, path: &str, body: impl Into<reqwest::Body>) -> Reply {
        let request = self.request(method, path).body(body);
        RUNTIME.block_on(async {
            let response = request.send().await.unwrap();
            let (status, headers) = (response.status().as_u16(), response.headers().clone());
            let bytes = response.bytes().await.unwrap();
            let body = match &bytes[..] {
                [] => Value::Null,
                _ if path == "/metrics" && status == 200 => String::from_utf8_lossy(&bytes).into(),
                _ => serde_json::from_slice(&bytes).unwrap(),
            };
            Reply { status, headers, body }
        })
    }

    /// The reply's body as it was sent, for what parsing it would change.
    pub fn post_for_text(&self, path: &str, body: Value) -> String {
        let request = self.request(Method::POST, path).body(body.to_string());
        RUNTIME.block_on(async { request.send().await.unwrap().text().await.unwrap() })
    }

    /// `None` if the connection fails, as when the daemon is killed.
    pub fn try_post(&self, path: &str, body: Value) -> Option<(u16, Value)> {
        RUNTIME.block_on(async {
            let response = self.request(Method::POST, path).body(body.to_string()).send().await.ok()?;
            Some((response.status().as_u16(), response.json().await.ok()?))
        })
    }

    pub fn try_chat(&self, model: &str) -> Option<(u16, Value)> {
        self.try_post(
            "/v1/chat/completions",
            json!({ "model": model, "messages": [{ "role": "user", "content": "Hi" }] }),
        )
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send(Method::GET, path, "")
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send(Method::POST, path, body.to_string())
    }

    pub fn chat(&self, model: &str) -> Reply {
        self.post(
            "/v1/chat/completions",
            json!({ "model": model, "messages": [{ "role": "user", "content": "Hi" }] }),
        )
    }

    /// A plain completion by the job `tiny`.
    pub fn complete(&self, prompt: &str, fields: Value) -> Reply {
        self.post("/v1/completions", completion(prompt, fields))
    }

    pub fn stream_completion(&self, prompt: &str, fields: Value) -> Stream {
        self.stream("/v1/completions", completion(prompt, fields))
    }

    /// The gateway passes a vendor's content type on.
    pub fn stream_vendor_completion(&self, prompt: &str) -> Stream {
        self.stream_of("text/event-stream; charset=utf-8", "/v1/completions", completion(prompt, json!({})))
    }

    pub fn stream(&self, path: &str, body: Value) -> Stream {
        self.stream_of("text/event-stream", path, body)
    }

    fn stream_of(&self, content_type: &str, path: &str, mut body: Value) -> Stream {
        body["stream"] = true.into();
        let request = self.request(Method::POST, path).json(&body);
        let response = RUNTIME.block_on(async { request.send().await }).unwrap();
        assert_eq!(response.headers()["content-type"], content_type, "{response:?}");
        Stream { response, pending: Vec::new() }
    }

    /// Sends a request, and leaves once the server has had time to begin its reply.
    pub fn abandon(&self, path: &str, body: Value) {
        let request = self.request(Method::POST, path).json(&body).timeout(std::time::Duration::from_secs(1));
        assert!(RUNTIME.block_on(async { request.send().await }).unwrap_err().is_timeout());
    }

    pub fn is_listening(&self) -> bool {
        std::net::TcpStream::connect(self.url.trim_start_matches("http://")).is_ok()
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, format!("{}{path}", self.url));
        self.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
    }
}

fn completion(prompt: &str, mut fields: Value) -> Value {
    (fields["model"], fields["prompt"]) = ("tiny".into(), prompt.into());
    fields
}

impl Reply {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body
    }

    /// The text of a chat or a plain completion.
    #[track_caller]
    pub fn said(self) -> String {
        let choice = &self.ok()["choices"][0];
        text(choice.get("text").unwrap_or(&choice["message"]["content"])).into()
    }

    #[track_caller]
    pub fn refused(self, status: u16, words: &[&str]) -> Self {
        assert_eq!(self.status, status, "{}", self.body);
        assert!(self.body["error"]["message"].is_string(), "{}", self.body);
        assert_has(&self.body, words);
        self
    }
}

impl Stream {
    /// Whether it comes to its end. If not, its last event must tell that the replica died.
    pub fn ends_whole(mut self) -> bool {
        while let Some(chunk) = RUNTIME.block_on(self.response.chunk()).unwrap() {
            self.pending.extend(chunk);
        }
        let sent = String::from_utf8_lossy(&self.pending);
        let last = sent.trim_end().lines().last().unwrap();
        assert!(last == "data: [DONE]" || last.starts_with(r#"data: {"error":{"message":"the replica of"#));
        last == "data: [DONE]"
    }

    /// The rest of the text, and the reason for its end.
    pub fn rest(self) -> (String, Value) {
        let choices: Vec<Value> = self.map(|mut chunk| chunk["choices"][0].take()).collect();
        let texts = choices
            .iter()
            .filter_map(|choice| choice["text"].as_str().or(choice["delta"]["content"].as_str()));
        (texts.collect(), choices.last().unwrap()["finish_reason"].clone())
    }
}

impl Iterator for Stream {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        loop {
            while let Some(end) = self.pending.iter().position(|byte| *byte == b'\n') {
                let line = String::from_utf8(self.pending.drain(..=end).collect()).unwrap();
                match line.trim_end().strip_prefix("data: ") {
                    Some("[DONE]") => return None,
                    Some(data) => return Some(serde_json::from_str(data).unwrap()),
                    None => {}
                }
            }
            let chunk = RUNTIME.block_on(self.response.chunk()).unwrap();
            self.pending.extend(chunk.expect("the stream ended without [DONE]"));
        }
    }
}
