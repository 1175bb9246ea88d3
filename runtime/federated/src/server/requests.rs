//! Each request, from its badge to its reply. Nothing reaches the rounds before it is whole and checked.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::stream;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::{Request, Response};
use shoal_storage::Bytes;
use shoal_transport::PublicKey;
use tokio::task::block_in_place;

use super::desk::{Cargo, Desk, Offer};
use super::inspector::Inspector;
use super::staging::Staged;
use crate::messages::{BADGE, Badge, Message, Refusal, decode, encode};
use crate::rounds::{Event, What};
use crate::{Weights, update};

/// Proxies and load balancers drop a request that is silent for much longer.
const LONG_POLL: Duration = Duration::from_secs(20);
/// An upload that is silent for so long is given up.
const SILENCE: Duration = Duration::from_secs(120);
const MESSAGE_BYTES: usize = 32 << 10;
const SCALARS_BYTES: usize = 16 << 10;
const MODEL_BYTES: usize = 64 << 30;

/// The far end of one connection.
pub struct Caller {
    key: PublicKey,
    name: OnceLock<String>,
    desk: Arc<Desk>,
}

impl Caller {
    pub fn new(key: PublicKey, desk: Arc<Desk>) -> Self {
        Self { key, name: OnceLock::new(), desk }
    }

    pub fn is_known(&self) -> bool {
        self.name.get().is_some()
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Response<BoxBody<Bytes, Infallible>> {
        let (status, parts) = match self.route(request).await {
            Ok(parts) => (200, parts),
            Err(refusal) => (refusal.status(), vec![refusal.to_string().into()]),
        };
        let len: usize = parts.iter().map(Bytes::len).sum();
        let body =
            StreamBody::new(stream::iter(parts.into_iter().map(|part| Ok(Frame::data(part)))));
        let response = Response::builder().status(status).header("content-length", len);
        response.body(BodyExt::boxed(body)).expect("the head is valid")
    }

    async fn route(&self, request: Request<Incoming>) -> Result<Vec<Bytes>, Refusal> {
        let (client, (head, body)) = (self.admit(&request)?, request.into_parts());
        let (path, id) = head.uri.path().rsplit_once('/').unwrap_or_default();
        let event =
            |what| Event { client: client.clone(), attempt: id.parse().unwrap_or_default(), what };
        let _slot = (head.method == "PUT").then(|| self.desk.upload_slot(client)).transpose()?;
        match (head.method.as_str(), path) {
            ("GET", "/v1/hello") => {}
            ("GET", "/v1/model") => {
                let offer = self.offer().filter(|offer| hex::encode(offer.terms.model) == id);
                return offer
                    .map(|it| it.file.clone())
                    .ok_or(Refusal::Late("that model is no longer served".into()));
            }
            ("POST", "/v1/message") => {
                let bytes =
                    tokio::time::timeout(SILENCE, Limited::new(body, MESSAGE_BYTES).collect())
                        .await;
                let message = bytes.ok().and_then(|bytes| decode(&bytes.ok()?.to_bytes()));
                let message =
                    message.ok_or(Refusal::Invalid("the message makes no sense".into()))?;
                let patience =
                    if matches!(message, Message::Leave) { Duration::ZERO } else { LONG_POLL };
                let knows = matches!(message, Message::Wait { was_put_off: true, .. });
                self.desk.submit(event(What::Said(message)), Cargo::None).await?;
                return Ok(vec![
                    encode(&self.desk.instruction(client, patience, knows).await).into(),
                ]);
            }
            ("PUT", "/v1/update") => {
                let body = self.knock(event(What::Update(None)), body).await?;
                let offer = self.offer().filter(|it| id.parse() == Ok(it.terms.attempt));
                let offer = offer.ok_or(Refusal::Late("that attempt is over".into()))?;
                let payload = update::payload_bytes(&offer.model, &offer.terms);
                let mut inspector = Inspector::new(&offer);
                let lens = payload..payload + SCALARS_BYTES;
                let mut staged = stage(body, lens, |bytes| inspector.see(bytes)).await?;
                let scalars = decode(&staged.rest(payload).map_err(unavailable)?);
                let scalars = scalars
                    .ok_or(Refusal::Invalid("the update does not have the model's shape".into()))?;
                let weight = inspector.weight(&scalars)?;
                self.desk
                    .submit(event(What::Update(Some(scalars))), Cargo::Update(staged, weight))
                    .await?;
            }
            ("PUT", "/v1/model") => {
                let body = self.knock(event(What::Model(false)), body).await?;
                let (draft, mut staged) =
                    (self.offer(), stage(body, 0..MODEL_BYTES, |_| ()).await?);
                let file = block_in_place(|| staged.rest(0)).map_err(unavailable)?.into();
                let check = || {
                    let (model, _) = Weights::with_metrics(&file)?;
                    draft
                        .map_or(Ok(()), |draft| model.check_like(&draft.model, true))
                        .and(model.scales())
                };
                block_in_place(check).map_err(Refusal::Invalid)?;
                self.desk.submit(event(What::Model(true)), Cargo::Model(file)).await?;
            }
            _ => return Err(Refusal::Invalid("these servers know no such request".into())),
        }
        Ok(Vec::new())
    }

    fn admit(&self, request: &Request<Incoming>) -> Result<&String, Refusal> {
        let settings = self.desk.board.read().settings.clone();
        if !self.is_known() {
            let badge = request
                .headers()
                .get(BADGE)
                .and_then(|text| decode::<Badge>(&hex::decode(text).ok()?));
            let is_ours = |badge: &Badge| {
                badge.key == self.key
                    && settings.authority.parse().is_ok_and(|it| badge.is_from(&it))
            };
            let badge = badge.filter(is_ours).ok_or(Refusal::Forbidden(
                "this client was not enrolled in this instance".into(),
            ))?;
            let _ = self.name.set(badge.name);
        }
        let name = self.name.wait();
        (!settings.revoked.contains(name)).then_some(name).ok_or_else(|| revoked(name))
    }

    fn offer(&self) -> Option<Arc<Offer>> {
        self.desk.board.read().offer.clone()
    }

    /// Asks whether an upload is wanted. One that is not is read all the same, or its sender would
    /// see a broken connection and not the reason.
    async fn knock(&self, event: Event, mut body: Incoming) -> Result<Incoming, Refusal> {
        let Err(refusal) = self.desk.submit(event, Cargo::None).await else { return Ok(body) };
        while let Ok(Some(_)) = next(&mut body).await {}
        Err(refusal)
    }
}

async fn next(body: &mut Incoming) -> Result<Option<Bytes>, Refusal> {
    match tokio::time::timeout(SILENCE, body.frame()).await {
        Ok(None) => Ok(None),
        Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
        _ => Err(Refusal::Unavailable("the upload stopped halfway".into())),
    }
}

async fn stage(
    mut body: Incoming,
    lens: std::ops::Range<usize>,
    mut see: impl FnMut(&[u8]),
) -> Result<Staged, Refusal> {
    let len = body
        .size_hint()
        .exact()
        .ok_or(Refusal::Invalid("an upload needs a Content-Length".into()))? as usize;
    if !lens.contains(&len) {
        return Err(Refusal::Invalid(format!(
            "the upload has {len} bytes, and not {} to {}",
            lens.start, lens.end
        )));
    }
    let mut staged = Staged::with_room(len).map_err(unavailable)?;
    while let Some(bytes) = next(&mut body).await? {
        see(&bytes);
        staged.write(&bytes).map_err(unavailable)?;
    }
    Ok(staged)
}

pub fn unavailable(error: std::io::Error) -> Refusal {
    Refusal::Unavailable(format!("the server cannot keep the upload: {error}"))
}

pub fn revoked(name: &str) -> Refusal {
    Refusal::Forbidden(format!("the client {name} has been revoked"))
}
