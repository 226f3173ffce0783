//! A shipping API that pays a courier. It knows nothing of keys or duplicates; all it does for the
//! proxy is to checkpoint what it has paid for.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::Notify, time::sleep};

use super::{Result, client, held};

const ATTEMPT: &str = "X-Idempotency-Attempt";
const RESUMED: &str = "X-Idempotency-Resumed";
const COURIER_DELAY: Duration = Duration::from_millis(200);

pub struct Api {
    proxy_admin: SocketAddr,
    charges: AtomicU32,
    charged: Notify,
    will_crash: AtomicBool,
}

impl Api {
    pub fn new(proxy_admin: SocketAddr) -> Self {
        Self { proxy_admin, charges: 0.into(), charged: Notify::new(), will_crash: false.into() }
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        while let Ok((stream, _)) = listener.accept().await {
            let api = self.clone();
            let service = service_fn(move |request| api.clone().handle(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    }

    /// An error closes the connection with no answer, which is all that the proxy sees of a crash.
    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
        match request.uri().path() {
            "/shipments" => self.create_shipment(request).await,
            _ => held::serve(&request),
        }
    }

    async fn create_shipment(&self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let parcel: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        let attempt = head.headers.get(ATTEMPT).ok_or("checkpoints are off")?;
        let checkpoint = |method, content| {
            let request = Request::builder().method(method).uri("/checkpoint");
            client::send(self.proxy_admin, request.header(ATTEMPT, attempt), content)
        };

        let label = if head.headers.contains_key(RESUMED) {
            let saved = checkpoint(Method::GET, String::new()).await?;
            if saved.status != StatusCode::OK {
                return in_doubt();
            }
            saved.body
        } else {
            let label = self.pay_courier().await;
            let saved = checkpoint(Method::PUT, label.clone()).await;
            if !saved.is_ok_and(|saved| saved.status == StatusCode::NO_CONTENT) {
                return in_doubt();
            }
            label
        };
        if self.will_crash.swap(false, Relaxed) {
            return Err("crashed".into());
        }
        respond(StatusCode::CREATED, json!({ "city": parcel["city"], "label": label }))
    }

    async fn pay_courier(&self) -> String {
        let number = self.charges.fetch_add(1, Relaxed) + 1;
        self.charged.notify_waiters();
        sleep(COURIER_DELAY).await;
        format!("TRK-{number:04}")
    }

    pub fn charges(&self) -> u32 {
        self.charges.load(Relaxed)
    }

    pub async fn next_charge(&self) {
        self.charged.notified().await;
    }

    pub fn crash_after_next_checkpoint(&self) {
        self.will_crash.store(true, Relaxed);
    }
}

/// A 502 is in `response.unknown`, so the proxy does not let a retry start afresh and pay again.
fn in_doubt() -> Result<Response<Full<Bytes>>> {
    respond(StatusCode::BAD_GATEWAY, json!({ "title": "The checkpoint failed" }))
}

pub fn respond(status: StatusCode, body: Value) -> Result<Response<Full<Bytes>>> {
    let response = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
    Ok(response.body(body.to_string().into())?)
}
