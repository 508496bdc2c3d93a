//! Serves the connections of a port. axum's own loop is not used, because it keeps a silent connection open forever,
//! until the process runs out of file descriptors.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::serve::Listener;
use futures_util::{StreamExt, stream};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// The time that a client has to send a request's headers, which also limits how long a connection can be idle. Proxies
/// keep idle connections for less time than this, so the proxy is the one that closes.
pub const HEADER_TIMEOUT: Duration = Duration::from_secs(120);

/// Accepts connections until `stop` is cancelled, and returns once the requests in flight are answered.
pub async fn serve_connections(
    mut listener: impl Listener,
    router: Router,
    stop: &CancellationToken,
    header_timeout: Duration,
) {
    let router = router.layer(middleware::from_fn(announce_close_after_unread_body));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(header_timeout);
    let connections = TaskTracker::new();
    while let Some((stream, _)) = stop.run_until_cancelled(listener.accept()).await {
        let service = TowerToHyperService::new(router.clone());
        let connection = builder.serve_connection(TokioIo::new(stream), service);
        let stop = stop.clone();
        connections.spawn(async move {
            let mut connection = pin!(connection);
            let was_stopped = stop.run_until_cancelled(connection.as_mut()).await.is_none();
            if was_stopped {
                connection.as_mut().graceful_shutdown();
                // An error here only means that the client has left.
                let _ = connection.await;
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// Adds `Connection: close` to the response if the handler did not read the request's body to its end. hyper closes
/// such a connection, and without the header the client would send its next request on it.
async fn announce_close_after_unread_body(request: Request, next: Next) -> Response {
    if request.body().is_end_stream() {
        return next.run(request).await;
    }
    let reached_end = Arc::new(AtomicBool::new(false));
    let end_detector = stream::poll_fn({
        let reached_end = reached_end.clone();
        move |_| {
            reached_end.store(true, Ordering::Relaxed);
            Poll::Ready(None)
        }
    });
    let request = request.map(|body| Body::from_stream(body.into_data_stream().chain(end_detector)));
    let mut response = next.run(request).await;
    if !reached_end.load(Ordering::Relaxed) {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::http::client::{client, without_tls};

    async fn start_server(router: Router, header_timeout: Duration) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            serve_connections(listener, router, &CancellationToken::new(), header_timeout).await
        });
        address
    }

    #[tokio::test]
    async fn only_an_unread_body_makes_the_response_close_the_connection() {
        let router = Router::new().route("/read", axum::routing::post(async |body: String| body));
        let address = start_server(router, HEADER_TIMEOUT).await;
        let client = client(|builder| without_tls(builder).no_proxy()).unwrap();
        for (path, body, closes) in [("read", "a", false), ("unread", "", false), ("unread", "a", true)] {
            let reply = client.post(format!("http://{address}/{path}")).body(body).send().await.unwrap();
            assert_eq!(reply.headers().contains_key(header::CONNECTION), closes, "{path} {body}");
        }
    }

    #[tokio::test]
    async fn unfinished_headers_time_out_and_a_slow_reply_does_not() {
        let header_timeout = Duration::from_millis(500);
        let slow_router = Router::new().fallback(async move || tokio::time::sleep(2 * header_timeout).await);
        let address = start_server(slow_router, header_timeout).await;
        for (sent, is_answered) in
            [("", false), ("GET / HTTP/1.1\r\n", false), ("GET / HTTP/1.1\r\n\r\n", true)]
        {
            let mut stream = TcpStream::connect(address).await.unwrap();
            stream.write_all(sent.as_bytes()).await.unwrap();
            let mut reply = String::new();
            tokio::time::timeout(100 * header_timeout, stream.read_to_string(&mut reply))
                .await
                .unwrap()
                .unwrap();
            assert_eq!(reply.starts_with("HTTP/1.1 200"), is_answered, "{reply}");
        }
    }
}
