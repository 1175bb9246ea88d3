//! Masks: AES-128 in counter mode, read as integers modulo 2⁶⁴.

use aes::Aes128Enc;
use aes::cipher::{Array, BlockCipherEncrypt, KeyInit};
use multiversion::multiversion;
use rayon::prelude::*;

use super::derive;
use crate::messages::{Digest, digest};
use crate::scalars::Scalars;

/// What stays in the first cache while every mask is added to it.
const WORDS: usize = 960;
/// What one thread takes at a time.
const SHARE: usize = 64 * WORDS;

#[derive(Clone)]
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
    if !words.is_empty() {
        let shares = words.par_chunks_mut(SHARE).enumerate();
        shares.for_each(|(number, words)| apply_at(masks, number * SHARE, words));
    }
    // Each name has a stream of its own, so that clients need not agree on the names.
    for (name, limbs) in scalars {
        let start = digest(name);
        add_streams(masks, bytemuck::pod_read_unaligned(&start[..16]), 0, limbs);
    }
}

/// For the part of an update that `passed` words come before.
pub fn apply_at(masks: &[Mask], passed: usize, words: &mut [u64]) {
    add_streams(masks, [passed as u64 / 2, 0], passed % 2, words);
}

/// The counter is a block's first word. All the masks share one run of counters.
fn add_streams(masks: &[Mask], [first, nonce]: [u64; 2], skip: usize, words: &mut [u64]) {
    if masks.is_empty() {
        return;
    }
    let ciphers: Vec<_> = masks.iter().map(|mask| Aes128Enc::new(&mask.key.into())).collect();
    let (mut counters, mut stream) = ([[0, nonce]; WORDS / 2 + 1], [[0u64; 2]; WORDS / 2 + 1]);
    for (words, start) in words.chunks_mut(WORDS).zip((0..).step_by(WORDS / 2)) {
        let blocks = (skip + words.len()).div_ceil(2);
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
            add(words, &stream.as_flattened()[skip..], mask.is_negative);
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add(words: &mut [u64], mask: &[u64], is_negative: bool) {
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

#[test]
fn masks_are_the_same_wherever_an_update_is_cut() {
    let (masks, mut whole) = ([Mask::own(&[2; 32], &[1; 32])], vec![0; 2 * SHARE + 3]);
    apply(&masks, &mut whole, &mut Scalars::new());
    for len in [1, WORDS + 1, SHARE + 2] {
        let mut cut = vec![0; whole.len()];
        cut.chunks_mut(len).enumerate().for_each(|(at, words)| apply_at(&masks, at * len, words));
        assert!(cut == whole);
    }
}
