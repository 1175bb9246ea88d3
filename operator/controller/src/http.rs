//! Metrics and health probes.

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::controller::Operator;
use crate::metrics::Metrics;

/// Empty while this replica stands by.
pub type Leading = Arc<OnceLock<Arc<Operator>>>;

/// Neither leading nor etcd has a say in health: a standby must be Ready for a rollout to go on.
pub async fn serve(
    listener: TcpListener,
    metrics: Metrics,
    leading: Leading,
) -> std::io::Result<()> {
    let routes = Router::new().route("/metrics", get(scrape)).route("/healthz", get("ok\n"));
    axum::serve(listener, routes.with_state((metrics, leading))).await
}

async fn scrape(State((metrics, leading)): State<(Metrics, Leading)>) -> impl IntoResponse {
    let render = move || metrics.render(leading.get().map(|it| (it.jobs(), &*it.plane)));
    match tokio::task::spawn_blocking(render)
        .await
        .map_err(anyhow::Error::new)
        .and_then(|text| Ok(text?))
    {
        Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    }
}
