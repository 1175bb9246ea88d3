//! Clients and a server, mostly with no network between them, for `shoal-fuzz`. Each function returns whether
//! all that it read was accepted.

mod http;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use shoal_collective::Damage;
use shoal_core::Metrics;
use shoal_storage::{Bytes, Dtype, Tensor};
use shoal_transport::Key;

pub use self::http::requests;
use super::desk::Offer;
use super::inspector::Inspector;
pub use super::staging::MEMORY_BYTES as STAGING_BYTES;
use super::staging::Staged;
use super::sums::{Sums, Totals};
use super::units;
use crate::masking::Member;
use crate::messages::{Encoding, Instruction, Kind, Message, Terms, Weighting, decode, encode};
use crate::rounds::{Attempt, Outcome};
use crate::settings::{Cohort, Rule, Strategy};
use crate::state::State;
use crate::update::{Update, payload_bytes};
use crate::{Issuer, Safeguards, Weights};

fn carry<T: Serialize + DeserializeOwned>(value: &T, damage: Damage<'_>) -> Option<T> {
    decode(&damage(&encode(value)))
}

fn model(byte: u8) -> Weights {
    let tensor = |(name, dtype, shape): (&str, _, _)| {
        (name.into(), Tensor { dtype, shape, data: vec![byte; 16].into() })
    };
    let tensors =
        [("a", Dtype::F32, vec![2, 2]), ("b", Dtype::F16, vec![8]), ("c", Dtype::I8, vec![16])];
    Weights { tensors: tensors.map(tensor).into(), buffers: ["b".into()].into() }
}

fn terms(weighting: Weighting, encoding: Encoding) -> Terms {
    let (kind, config) = (Kind::Train, [("epochs".into(), "2".into())].into());
    Terms { attempt: 7, iteration: 1, kind, model: [0; 32], config, weighting, encoding }
}

fn step(state: &State) -> State {
    let strategy = Strategy { name: Rule::FedAdam, ..<_>::default() };
    strategy.apply(state, &vec![0.1; state.model.count()])
}

/// A model, and a checkpoint.
pub fn files() -> [Vec<u8>; 2] {
    let mut state = State { model: model(60), ..<_>::default() };
    (state.ledger.scales, state.ledger.usual_weight) = (vec![1.0; 3], 64.0);
    let parts =
        [state.model.to_parts(&[("loss".into(), 0.5)].into()).ok(), step(&state).to_parts().ok()];
    parts.map(|parts| parts.expect("it is a model").concat())
}

/// As a server takes a first model and moves it, and as a client casts its own to it.
pub fn take_model(file: &Bytes) -> bool {
    let Ok((model, _)) = Weights::with_metrics(file) else { return false };
    model.scales().is_ok()
        && self::model(61).cast_like(&model).is_ok()
            & step(&State { model, ..<_>::default() }).to_parts().is_ok()
}

/// As servers go on from a checkpoint, through one masked iteration.
pub fn resume(file: &Bytes) -> bool {
    let Ok(Some(mut state)) = State::parse(file) else { return false };
    let (units, means) = (units::choose(&state.ledger, None), vec![0.1; state.model.count()]);
    let totals = Totals { weight: 3.0, divisor: 3.0, is_faint: false, metrics: Metrics::new() };
    units::review(&mut state.ledger, &state.model, &units, &means, &totals, 3);
    step(&state).to_parts().is_ok()
}

/// In each encoding, the terms go to a client and its update comes back.
pub fn uploads(damage: Damage<'_>) -> bool {
    let all = [
        terms(Weighting::Samples, Encoding::Floats),
        terms(Weighting::Fair { q: 1.0, rate: 0.1 }, Encoding::Int8),
        terms(Weighting::Clipped { norm: 1.0, are_gradients: false }, Encoding::Floats),
        terms(Weighting::Equal, Encoding::Masked(vec![-20; 3])),
    ];
    all.into_iter().all(|terms| upload(terms, damage).is_some())
}

fn upload(terms: Terms, damage: Damage<'_>) -> Option<()> {
    let (offer, metrics) =
        (Offer { terms, model: model(60), file: Vec::new() }, [("loss".into(), 0.5)].into());
    let heard = carry(&offer.terms, damage)?;
    let own = (heard.kind == Kind::Train).then(|| model(61));
    let update = Update::new(&heard, &offer.model, own.as_ref(), (9, &metrics), (3, &[])).ok()?;
    let (len, body) = (update.len, Vec::from_iter(Arc::new(update).pieces()).concat());
    assert_eq!(body.len(), len, "an upload is not as long as it says");

    let (body, mut inspector) = (damage(&body), Inspector::new(&offer));
    body.chunks(7).for_each(|bytes| inspector.see(bytes));
    let weight =
        inspector.weight(&decode(body.get(payload_bytes(&offer.model, &offer.terms)..)?)?).ok()?;
    let (mut staged, mut sums) = (Staged::with_room(body.len()).ok()?, Sums::default());
    sums.start(&offer, &Strategy::default());
    staged.write(&body).ok().and_then(|()| sums.add(&offer, staged, weight).ok())?;
    let is_masked = matches!(offer.terms.encoding, Encoding::Masked(_));
    assert!(is_masked || sums.means().iter().all(|sum| sum.is_finite()), "the sum is spoiled");
    Some(())
}

/// Four clients go through the rounds of masking, and the last drops out before its upload.
pub fn masked_attempt(damage: Damage<'_>) -> bool {
    let terms = terms(Weighting::Equal, Encoding::Masked(Vec::new()));
    let mut attempt =
        Attempt::new(terms.clone(), Cohort { size: 4, min_updates: 3, ..<_>::default() }, None, 0);
    let issuer = Issuer::derive("uid", |purpose| Key::PUBLIC.derive(purpose));
    let safeguards = Safeguards { least_updates: 3, neighbours: None };
    let mut clients = ["a", "b", "c", "d"].map(|name| {
        (name, Member::new(&issuer.enroll(name, "", Some(safeguards)), safeguards, &terms))
    });
    let mut trusted = BTreeSet::new();
    let outcome = (0..5).find_map(|round| {
        for (name, member) in &mut clients[..if round < 2 { 4 } else { 3 }] {
            let message = match attempt.instruction(name).and_then(|it| carry(&it, damage)) {
                Some(Instruction::Invite(_)) => Ok(Message::Join(Some(member.card.clone().into()))),
                Some(Instruction::Roster(all, cards)) => {
                    member.share(&all, cards, &mut trusted).map(Message::Shares)
                }
                Some(Instruction::Survivors(all)) => member.vouch(all).map(Message::Vouch),
                Some(Instruction::Unmask(all, vouchers)) => {
                    member.reveal(all, &vouchers).map(Message::Reveal)
                }
                Some(Instruction::Work(sealed)) => {
                    let _ = attempt.upload(
                        name,
                        terms.attempt,
                        member.masks(&sealed).ok().map(|_| <_>::default()),
                    );
                    continue;
                }
                _ => continue,
            };
            let message = message.ok().and_then(|message| carry(&message, damage));
            let _ = message.map(|message| attempt.hear(name, terms.attempt, message));
        }
        attempt.advance(round)
    });
    outcome == Some(Outcome::Summed) && attempt.leftover_masks(0, 1).is_some()
}
