//! Metrics and health probes.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::controller::Operator;

pub async fn serve(listener: TcpListener, operator: Arc<Operator>) -> std::io::Result<()> {
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready));
    axum::serve(listener, routes.with_state(operator)).await
}

async fn metrics(State(operator): State<Arc<Operator>>) -> impl IntoResponse {
    match operator.metrics.render(&operator.jobs(), &operator.plane) {
        Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    }
}

/// etcd has no say: agents must still reach an operator whose store is away.
async fn ready(State(operator): State<Arc<Operator>>) -> impl IntoResponse {
    match operator.is_ready() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "still listing jobs and pods\n"),
    }
}
