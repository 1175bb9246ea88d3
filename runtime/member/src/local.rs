//! Messages on the socket between a worker and its agent.

use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use prost::Message;
use shoal_core::limits::MESSAGE_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt};

/// An abstract name needs no writable folder, and goes when the agent does.
pub fn address(name: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(name)
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_le_bytes()[..], &message.encode_to_vec()].concat()
}

pub fn read<M: Message + Default>(mut from: impl Read) -> io::Result<M> {
    let mut prefix = [0; 4];
    from.read_exact(&mut prefix)?;
    let mut body = body_for(prefix, MESSAGE_BYTES)?;
    from.read_exact(&mut body)?;
    Ok(M::decode(&*body)?)
}

/// Reads a message of at most `limit` bytes.
pub async fn read_async<M: Message + Default>(
    from: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<M> {
    let mut prefix = [0; 4];
    from.read_exact(&mut prefix).await?;
    let mut body = body_for(prefix, limit)?;
    from.read_exact(&mut body).await?;
    Ok(M::decode(&*body)?)
}

fn body_for(prefix: [u8; 4], limit: usize) -> io::Result<Vec<u8>> {
    let len = u32::from_le_bytes(prefix) as usize;
    if len > limit {
        return Err(io::Error::other(format!("a message of {len} bytes is too long")));
    }
    Ok(vec![0; len])
}
