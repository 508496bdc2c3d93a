//! A port's connections. axum's own loop keeps a silent one for ever, until no file can be opened.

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

/// After `stop`, returns once the requests under way are answered.
pub async fn serve(
    mut listener: impl Listener,
    router: Router,
    stop: &CancellationToken,
    head_time: Duration,
) {
    let router = router.layer(middleware::from_fn(close_unless_read));
    let (open, mut builder) = (TaskTracker::new(), http1::Builder::new());
    builder.timer(TokioTimer::new()).header_read_timeout(head_time);
    while let Some((stream, _)) = stop.run_until_cancelled(listener.accept()).await {
        let service = TowerToHyperService::new(router.clone());
        let (connection, stop) = (builder.serve_connection(TokioIo::new(stream), service), stop.clone());
        open.spawn(async move {
            let mut connection = pin!(connection);
            if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                // A client that leaves is no fault.
                let _ = connection.await;
            }
        });
    }
    drop(listener);
    open.close();
    open.wait().await;
}

/// hyper ends the connection after a body that is not read to its end. Untold, a client sends its next request there.
async fn close_unless_read(request: Request, next: Next) -> Response {
    if request.body().is_end_stream() {
        return next.run(request).await;
    }
    let is_read = Arc::new(AtomicBool::new(false));
    let at_end = is_read.clone();
    let end = stream::poll_fn(move |_| {
        at_end.store(true, Ordering::Relaxed);
        Poll::Ready(None)
    });
    let mut response =
        next.run(request.map(|body| Body::from_stream(body.into_data_stream().chain(end)))).await;
    if !is_read.load(Ordering::Relaxed) {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

#[tokio::test]
async fn a_client_is_told_of_the_connection_s_end_only_after_an_unread_body() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let router = Router::new().route("/read", axum::routing::post(async |body: String| body));
    tokio::spawn(async move { serve(listener, router, &CancellationToken::new(), super::HEAD_TIME).await });
    let client = super::client(|builder| super::without_tls(builder).no_proxy()).unwrap();
    for (path, body, closes) in [("read", "a", false), ("unread", "", false), ("unread", "a", true)] {
        let reply = client.post(format!("http://{address}/{path}")).body(body).send().await.unwrap();
        assert_eq!(reply.headers().contains_key(header::CONNECTION), closes, "{path} {body}");
    }
}

#[tokio::test]
async fn a_client_that_sends_no_whole_head_is_dropped_and_a_slow_reply_is_not() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, time) = (listener.local_addr().unwrap(), Duration::from_millis(500));
    let router = Router::new().fallback(async move || tokio::time::sleep(2 * time).await);
    tokio::spawn(async move { serve(listener, router, &CancellationToken::new(), time).await });
    for (sent, is_answered) in [("", false), ("GET / HTTP/1.1\r\n", false), ("GET / HTTP/1.1\r\n\r\n", true)]
    {
        let (mut stream, mut reply) = (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
        stream.write_all(sent.as_bytes()).await.unwrap();
        tokio::time::timeout(100 * time, stream.read_to_string(&mut reply)).await.unwrap().unwrap();
        assert_eq!(reply.starts_with("HTTP/1.1 200"), is_answered, "{reply}");
    }
}
