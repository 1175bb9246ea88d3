//! A client's side of one attempt. Every error is something that an honest server would not do.

use std::collections::BTreeSet;

use bytes::Bytes;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use vsss_rs::Gf256;
use x25519_dalek::{PublicKey as Public, StaticSecret as Secret};

use super::{Graph, Mask, SHARE_BYTES, commitment, context, derive};
use crate::credentials::{Credentials, Safeguards};
use crate::messages::{ByHolder, Card, Digest, Terms, digest, encode};

pub struct Member {
    pub card: Card,
    credentials: Credentials,
    least: usize,
    terms: Terms,
    sealing: Secret,
    masking: Secret,
    seed: Digest,
    cohort: Option<Cohort>,
}

struct Cohort {
    context: Digest,
    size: usize,
    me: u32,
    threshold: usize,
    holders: Vec<Holder>,
    /// The one list that this client has answered to.
    survivors: Option<Vec<u32>>,
}

struct Holder {
    number: u32,
    card: Card,
    /// Agreed between the sealing keys.
    secret: Digest,
    /// This client's share of its seed, and then of its masking key.
    shares: Option<Vec<u8>>,
}

impl Card {
    fn statement(&self, terms: &Digest) -> Vec<u8> {
        encode(&("card", terms, self.sealing, self.masking, self.seed))
    }
}

impl Member {
    pub fn new(credentials: &Credentials, safeguards: Safeguards, terms: &Terms) -> Self {
        let [sealing, masking] = [(); 2].map(|()| Secret::from(rand::random::<Digest>()));
        let seed: Digest = rand::random();
        let mut card = Card {
            badge: credentials.badge(),
            sealing: Public::from(&sealing).to_bytes(),
            masking: Public::from(&masking).to_bytes(),
            seed: commitment(&seed),
            signature: Bytes::new(),
        };
        card.signature = credentials.key.sign(&card.statement(&digest(terms))).into();
        let (credentials, terms, least) =
            (credentials.clone(), terms.clone(), safeguards.least_updates);
        Self { card, credentials, least, terms, sealing, masking, seed, cohort: None }
    }

    pub fn cohort_size(&self) -> usize {
        self.cohort.as_ref().map_or(1, |cohort| cohort.size)
    }

    /// Checks the holders' `cards`, and seals shares for them. The badges in `trusted` were checked before.
    pub fn share(
        &mut self,
        all: &[Digest],
        cards: Vec<Card>,
        trusted: &mut BTreeSet<Digest>,
    ) -> Result<ByHolder, String> {
        if self.cohort.is_some() {
            return Err("they named a second cohort".into());
        }
        self.check_size(all.len(), "a cohort")?;
        let (own, context, terms) =
            (digest(&self.card), context(&self.terms, all), digest(&self.terms));
        let me =
            all.iter().position(|card| *card == own).ok_or("they changed this client's keys")?
                as u32;
        let graph =
            Graph::new(&context, all.len(), self.credentials.masking.and_then(|it| it.neighbours));
        let (numbers, names) =
            (graph.holders(me), BTreeSet::from_iter(cards.iter().map(|card| &card.badge.name)));
        if cards.len() != numbers.len() || names.len() != numbers.len() {
            return Err("they gave the wrong neighbours".into());
        }
        let split = |secret: &Digest| {
            Gf256::split_bytes(graph.threshold(), numbers.len(), secret, rand::rng())
        };
        let [seeds, keys] = [&self.seed, self.masking.as_bytes()]
            .map(|it| split(it).map_err(|error| error.to_string()));
        let shares = seeds?.into_iter().zip(keys?).map(|(seed, key)| [seed, key].concat());
        let (mut holders, mut sealed) = (Vec::new(), Vec::new());
        for ((&number, card), mut shares) in numbers.iter().zip(cards).zip(shares) {
            let (badge, name) = (digest(&card.badge), &card.badge.name);
            let is_enrolled =
                trusted.contains(&badge) || card.badge.is_from(&self.credentials.authority);
            let is_signed = card.badge.key.has_signed(&card.statement(&terms), &card.signature);
            if !is_enrolled || !is_signed || digest(&card) != all[number as usize] {
                return Err(format!(
                    "the keys that they gave for {name:.64?} are not that client's"
                ));
            }
            trusted.insert(badge);
            let secret = agree(&self.sealing, card.sealing)?;
            let own = (number == me).then(|| shares.clone());
            let sealing = key(&secret, &context, me, number).seal_in_place_append_tag(
                once(),
                Aad::empty(),
                &mut shares,
            );
            sealed.push(sealing.ok().filter(|()| number != me).map(|()| shares.into()));
            holders.push(Holder { number, card, secret, shares: own });
        }
        let threshold = graph.threshold();
        self.cohort =
            Some(Cohort { context, size: all.len(), me, threshold, holders, survivors: None });
        Ok(sealed)
    }

    /// Opens the shares of the holders that are still there, and returns all the masks to add.
    pub fn masks(&mut self, sealed: &ByHolder) -> Result<Vec<Mask>, String> {
        let Cohort { context, me, threshold, holders, .. } =
            self.cohort.as_mut().ok_or(TOO_SOON)?;
        if sealed.len() != holders.len() {
            return Err("they gave the wrong neighbours' shares".into());
        }
        let mut masks = vec![Mask::own(&self.seed, context)];
        for (holder, sealed) in
            holders.iter_mut().zip(sealed).filter(|(holder, _)| holder.number != *me)
        {
            holder.shares = None;
            let Some(mut shares) = sealed.as_deref().map(Vec::from) else { continue };
            let key = key(&holder.secret, context, holder.number, *me);
            let opened = key
                .open_in_place(once(), Aad::empty(), &mut shares)
                .ok()
                .filter(|it| it.len() == 2 * SHARE_BYTES);
            let name = &holder.card.badge.name;
            holder.shares =
                Some(opened.ok_or(format!("the shares of {name:?} do not open"))?.into());
            masks.push(Mask::between(
                &agree(&self.masking, holder.card.masking)?,
                context,
                *me,
                holder.number,
            ));
        }
        (masks.len() >= *threshold)
            .then_some(masks)
            .ok_or("they left this client too few neighbours".into())
    }

    pub fn vouch(&mut self, survivors: Vec<u32>) -> Result<Bytes, String> {
        let statement = self.accept(survivors)?;
        Ok(self.credentials.key.sign(&statement).into())
    }

    /// Gives a survivor's share of its seed, and anyone else's of its masking key, once a majority of
    /// the holders have signed the same list.
    pub fn reveal(&mut self, survivors: Vec<u32>, vouchers: &ByHolder) -> Result<ByHolder, String> {
        let statement = self.accept(survivors.clone())?;
        let Cohort { holders, threshold, .. } = self.cohort.as_ref().ok_or(TOO_SOON)?;
        let has_survived = |holder: &Holder| survivors.binary_search(&holder.number).is_ok();
        let is_sound = |(holder, voucher): &(&Holder, &Option<Bytes>)| {
            has_survived(holder)
                && voucher
                    .as_ref()
                    .is_some_and(|it| holder.card.badge.key.has_signed(&statement, it))
        };
        if holders.iter().zip(vouchers).filter(is_sound).nth(threshold - 1).is_none() {
            return Err("too few neighbours have signed their list of survivors".into());
        }
        let share = |holder: &Holder| {
            let (seed, key) = holder.shares.as_ref()?.split_at(SHARE_BYTES);
            Some(Bytes::copy_from_slice(if has_survived(holder) { seed } else { key }))
        };
        Ok(holders.iter().map(share).collect())
    }

    /// Returns what a voucher signs.
    fn accept(&mut self, survivors: Vec<u32>) -> Result<Vec<u8>, String> {
        self.check_size(survivors.len(), "a sum")?;
        let cohort = self.cohort.as_mut().ok_or(TOO_SOON)?;
        let has = |number| survivors.binary_search(number).is_ok();
        let is_possible = survivors.is_sorted_by(|a, b| a < b)
            && survivors.last() < Some(&(cohort.size as u32))
            && has(&cohort.me)
            && cohort.holders.iter().all(|holder| holder.shares.is_some() || !has(&holder.number));
        if !is_possible {
            return Err("their list of survivors cannot be right".into());
        }
        if *cohort.survivors.get_or_insert_with(|| survivors.clone()) != survivors {
            return Err(
                "they named a second list of survivors, which asks for both kinds of share".into(),
            );
        }
        Ok(encode(&("survivors", cohort.context, digest(&survivors))))
    }

    fn check_size(&self, size: usize, what: &str) -> Result<(), String> {
        (size >= self.least).then_some(()).ok_or_else(|| {
            format!(
                "they named {what} of {size}, and this client was enrolled for {} or more",
                self.least
            )
        })
    }
}

const TOO_SOON: &str = "they skipped a round";

fn agree(own: &Secret, theirs: Digest) -> Result<Digest, String> {
    let secret = own.diffie_hellman(&theirs.into());
    secret.was_contributory().then(|| secret.to_bytes()).ok_or("a neighbour's key is weak".into())
}

fn key(secret: &Digest, context: &Digest, from: u32, to: u32) -> LessSafeKey {
    let key = derive(secret, context, &("sealing", from, to));
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key).expect("it has 32 bytes"))
}

/// Each key seals one message.
fn once() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}
