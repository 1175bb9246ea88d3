//! Messages between an agent and the control plane, cut up and put together again.

use prost::Message;
use prost::bytes::Bytes;
use shoal_core::limits::{MESSAGE_BYTES, PROCESSES_PER_POD, WORKERS};

use crate::{Census, Heartbeat, Malformed, Piece, ensure};

/// The most that an encoded piece takes.
pub const BYTES: usize = 8000;

pub fn cut(mut left: Bytes) -> impl Iterator<Item = Piece> {
    std::iter::from_fn(move || {
        let data = left.split_to(left.len().min(BYTES - 8));
        (!data.is_empty()).then(|| Piece { data: data.into(), is_last: left.is_empty() })
    })
}

/// True once the message is whole.
pub fn join(whole: &mut Vec<u8>, Piece { data, is_last }: Piece) -> Result<bool, Malformed> {
    ensure(whole.len() + data.len() <= MESSAGE_BYTES && (is_last || !data.is_empty()), "length")?;
    whole.extend(data);
    Ok(is_last)
}

pub fn heartbeat(bytes: &[u8]) -> Result<Heartbeat, Malformed> {
    let Census { report, remembered } = Census::decode(bytes).map_err(|_| Malformed("encoding"))?;
    ensure(report.unwrap_or_default().workers.len() <= PROCESSES_PER_POD as usize, "worker count")?;
    let listed = remembered.and_then(|it| it.membership).unwrap_or_default();
    // Those who are leaving stay on the list beside their successors.
    ensure(listed.members.len() + listed.servers.len() <= 3 * WORKERS as usize, "member count")?;
    Heartbeat::decode(bytes).map_err(|_| Malformed("encoding"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Membership, Orders, PodReport};

    #[test]
    fn a_long_heartbeat_comes_through_in_pieces_and_an_endless_one_does_not() {
        let (sent, mut whole) =
            (Heartbeat { pod: "a".repeat(3 * BYTES), ..<_>::default() }, Vec::new());
        let pieces = Vec::from_iter(cut(sent.encode_to_vec().into()));
        assert!(pieces.iter().all(|piece| piece.encoded_len() <= BYTES));
        let ends =
            Vec::from_iter(pieces.iter().map(|piece| join(&mut whole, piece.clone()).unwrap()));
        assert_eq!((ends, heartbeat(&whole)), (vec![false, false, false, true], Ok(sent)));
        assert!((0..9999).any(|_| join(&mut whole, pieces[0].clone()).is_err()));
    }

    #[test]
    fn lists_are_counted_before_they_are_read() {
        let report = Some(PodReport { workers: vec![<_>::default(); 257], ..<_>::default() });
        let membership =
            Some(Membership { members: vec![<_>::default(); 60_001], ..<_>::default() });
        let remembered = Some(Orders { membership, ..<_>::default() });
        for (message, name) in [
            (Heartbeat { report, ..<_>::default() }, "worker count"),
            (Heartbeat { remembered, ..<_>::default() }, "member count"),
        ] {
            assert_eq!(heartbeat(&message.encode_to_vec()), Err(Malformed(name)));
        }
    }
}
