//! The servers' side: from revealed shares to the masks that did not cancel.

use vsss_rs::Gf256;
use x25519_dalek::{PublicKey as Public, StaticSecret as Secret};

use super::{Mask, commitment};
use crate::messages::{Card, Digest};

/// What takes `member`'s masks out of the sum. If it survived, the `shares` are of its seed. If it
/// did not, they are of its masking key, and its neighbours that survived are the `others`.
pub fn leftover_masks<'a>(
    context: &Digest,
    (member, card): (u32, &Card),
    shares: Vec<Vec<u8>>,
    others: Option<impl Iterator<Item = (u32, &'a Card)>>,
) -> Option<Vec<Mask>> {
    let secret = Digest::try_from(Gf256::combine_bytes(shares).ok()?).ok()?;
    let Some(others) = others else {
        return (commitment(&secret) == card.seed)
            .then(|| vec![Mask::own(&secret, context).opposite()]);
    };
    let key =
        Some(Secret::from(secret)).filter(|key| Public::from(key).to_bytes() == card.masking)?;
    let mask = |(other, card): (u32, &Card)| {
        Mask::between(key.diffie_hellman(&card.masking.into()).as_bytes(), context, member, other)
    };
    Some(others.map(mask).collect())
}
