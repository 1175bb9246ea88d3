//! A message is one or more frames: a [`Header`], then up to [`FRAME_BYTES`] of payload.

use crate::Signature;

/// Frames are bounded so that one cut short by an abort can be finished from a copy, which keeps
/// the link usable in the next epoch.
pub const FRAME_BYTES: usize = 256 << 10;
pub const HEADER_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub tag: Tag,
    pub len: u32,
}

/// The call that a frame belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tag {
    pub epoch: u64,
    /// Counts calls within the epoch, and wraps.
    pub sequence: u32,
    pub signature: Signature,
}

impl Header {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let Tag { epoch, sequence, signature } = self.tag;
        let counts = u64::from(sequence) | u64::from(self.len) << 32;
        bytemuck::cast([epoch, counts, signature[0], signature[1]].map(u64::to_le))
    }

    pub fn decode(bytes: [u8; HEADER_BYTES]) -> Self {
        let [epoch, counts, first, second] = bytemuck::cast::<_, [u64; 4]>(bytes).map(u64::from_le);
        let tag = Tag { epoch, sequence: counts as u32, signature: [first, second] };
        Self { tag, len: (counts >> 32) as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wire_format_is_pinned() {
        let header = Header { tag: Tag { epoch: 1, sequence: 2, signature: [4, 5] }, len: 3 };
        let bytes = *b"\x01\0\0\0\0\0\0\0\x02\0\0\0\x03\0\0\0\x04\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0";
        assert_eq!(header.encode(), bytes);
        assert_eq!(Header::decode(bytes), header);
    }
}
