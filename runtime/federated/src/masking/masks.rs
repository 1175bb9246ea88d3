//! Masks: AES-128 in counter mode, read as integers modulo 2⁶⁴.

use aes::Aes128Enc;
use aes::cipher::{Array, BlockCipherEncrypt, KeyInit};
use multiversion::multiversion;

use super::derive;
use crate::messages::{Digest, digest};
use crate::scalars::Scalars;

/// What stays in the first cache while every mask is added to it.
const WORDS: usize = 960;

pub struct Mask {
    key: [u8; 16],
    is_negative: bool,
}

impl Mask {
    pub fn own(seed: &[u8], context: &Digest) -> Self {
        Self::of(derive(seed, context, &"own mask"), false)
    }

    /// The one that `member` adds, from the secret that it has agreed with `other`.
    pub fn between(secret: &[u8], context: &Digest, member: u32, other: u32) -> Self {
        Self::of(
            derive(secret, context, &("mask", member.min(other), member.max(other))),
            member > other,
        )
    }

    fn of(key: Digest, is_negative: bool) -> Self {
        Self { key: std::array::from_fn(|at| key[at]), is_negative }
    }

    #[must_use]
    pub fn opposite(self) -> Self {
        Self { is_negative: !self.is_negative, ..self }
    }
}

pub fn apply(masks: &[Mask], words: &mut [u64], scalars: &mut Scalars) {
    add_streams(masks, [0; 2], words);
    // Each name has a stream of its own, so that clients need not agree on the names.
    for (name, limbs) in scalars {
        let start = digest(name);
        add_streams(masks, bytemuck::pod_read_unaligned(&start[..16]), limbs);
    }
}

/// The counter is a block's first word. All the masks share one run of counters.
fn add_streams(masks: &[Mask], [first, nonce]: [u64; 2], words: &mut [u64]) {
    let ciphers: Vec<_> = masks.iter().map(|mask| Aes128Enc::new(&mask.key.into())).collect();
    let (mut counters, mut stream) = ([[0, nonce]; WORDS / 2], [[0u64; 2]; WORDS / 2]);
    for (words, start) in
        words.chunks_mut(WORDS).zip((0..).step_by(WORDS / 2)).filter(|_| !masks.is_empty())
    {
        let blocks = words.len().div_ceil(2);
        counters
            .iter_mut()
            .zip(start..)
            .for_each(|(counter, at)| counter[0] = first.wrapping_add(at));
        for (cipher, mask) in ciphers.iter().zip(masks) {
            let from = Array::cast_slice_from_core(bytemuck::cast_slice::<_, [u8; 16]>(
                &counters[..blocks],
            ));
            let into = Array::cast_slice_from_core_mut(bytemuck::cast_slice_mut::<_, [u8; 16]>(
                &mut stream[..blocks],
            ));
            cipher.encrypt_blocks_b2b(from, into).expect("they have one length");
            add(words, stream.as_flattened(), mask.is_negative);
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
pub fn add(words: &mut [u64], mask: &[u64], is_negative: bool) {
    for (word, &mask) in words.iter_mut().zip(mask) {
        *word = if is_negative { word.wrapping_sub(mask) } else { word.wrapping_add(mask) };
    }
}

#[test]
fn a_mask_is_the_known_one_and_every_bit_of_its_seed_matters() {
    let first_words = |seed: [u8; 32]| {
        let mut words = [0; 3];
        apply(&[Mask::own(&seed, &[1; 32])], &mut words, &mut Scalars::new());
        words
    };
    // From OpenSSL's HKDF and AES.
    assert_eq!(first_words([0; 32]), [0x1b189badd69e4b4, 0xe9055b1fd909926d, 0x1656143b035adf6e]);
    let one_bit = |bit: usize| std::array::from_fn(|at| u8::from(at == bit / 8) << (bit % 8));
    let all: std::collections::HashSet<_> =
        (0..=256).map(|bit| first_words(one_bit(bit))).collect();
    assert_eq!(all.len(), 257);
}
