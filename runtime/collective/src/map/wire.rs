//! What the driver sends each rank for a call, and the answer.

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use shoal_storage::Bytes;

use super::Ragged;
use crate::Error;

/// One rank's part of one call.
#[derive(Default)]
pub struct Share {
    pub map: u64,
    /// Maps whose functions and data may be dropped.
    pub dropped: Vec<u64>,
    /// Empty if this rank has been sent it before.
    pub function: Bytes,
    /// The data of the jobs that are new to this rank.
    pub data: Vec<(u64, Bytes)>,
    /// The caller's own, for a [`Worker`](super::Worker) to interpret.
    pub context: Bytes,
    pub shared: Vec<f64>,
    /// In rising order.
    pub jobs: Vec<u64>,
    /// A row for each.
    pub params: Ragged,
}

/// Each job's output and the seconds that it took, or the first job that failed and why.
pub type Answer = Result<(Ragged, Vec<f64>), (u64, String)>;

impl Share {
    pub(super) fn encode(&self) -> Vec<u8> {
        let (mut out, new) = (Writer::default(), self.data.iter().map(|(job, _)| *job));
        out.put(&[self.map]).put(&self.dropped).put(&self.function).put(&self.context);
        out.put(&self.shared)
            .put(&self.jobs)
            .put_ragged(&self.params)
            .put(&new.collect::<Vec<_>>());
        self.data.iter().fold(&mut out, |out, (_, data)| out.put(data));
        out.0
    }

    pub(super) fn decode(bytes: Vec<u8>) -> Result<Self, Error> {
        let from = &mut Reader(bytes.into());
        let mut share = Self {
            map: *from.take()?.first().ok_or_else(senseless)?,
            dropped: from.take()?,
            function: from.bytes()?,
            context: from.bytes()?,
            shared: from.take()?,
            jobs: from.take()?,
            params: from.ragged()?,
            data: Vec::new(),
        };
        for job in from.take()? {
            share.data.push((job, from.bytes()?));
        }
        let fits = share.jobs.len() == share.params.rows().len();
        fits.then_some(share).ok_or_else(senseless)
    }
}

pub(super) fn encode(answer: &Answer) -> Vec<u8> {
    let mut out = Writer::default();
    match answer {
        Ok((outputs, seconds)) => out.put::<u64>(&[]).put_ragged(outputs).put(seconds),
        Err((job, message)) => out.put(&[*job]).put(message.as_bytes()),
    };
    out.0
}

pub(super) fn decode(bytes: Vec<u8>) -> Result<Answer, Error> {
    let from = &mut Reader(bytes.into());
    Ok(match from.take::<u64>()?.first() {
        None => match (from.ragged()?, from.take()?) {
            (outputs, seconds) if outputs.rows().len() == seconds.len() => Ok((outputs, seconds)),
            _ => return Err(senseless()),
        },
        Some(&job) => Err((job, String::from_utf8_lossy(&from.bytes()?).into())),
    })
}

pub(super) fn senseless() -> Error {
    Error::Failed("a rank of the pool sent a message that makes no sense".into())
}

/// Slices, each after its length in bytes.
#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn put<T: Pod>(&mut self, values: &[T]) -> &mut Self {
        self.0.extend((size_of_val(values) as u64).to_le_bytes());
        self.0.extend_from_slice(cast_slice(values));
        self
    }

    fn put_ragged(&mut self, ragged: &Ragged) -> &mut Self {
        self.put(ragged.values()).put(ragged.ends())
    }
}

struct Reader(Bytes);

impl Reader {
    fn bytes(&mut self) -> Result<Bytes, Error> {
        let (len, rest) = self.0.split_first_chunk().ok_or_else(senseless)?;
        let len = usize::try_from(u64::from_le_bytes(*len)).ok().filter(|&len| len <= rest.len());
        Ok(self.0.split_to(8 + len.ok_or_else(senseless)?).slice(8..))
    }

    fn take<T: Pod>(&mut self) -> Result<Vec<T>, Error> {
        let bytes = self.bytes()?;
        let is_whole = bytes.len().is_multiple_of(size_of::<T>());
        is_whole.then(|| pod_collect_to_vec(&bytes)).ok_or_else(senseless)
    }

    fn ragged(&mut self) -> Result<Ragged, Error> {
        Ragged::new(self.take()?, self.take()?).ok_or_else(senseless)
    }
}

#[test]
fn a_share_that_is_cut_short_is_an_error() {
    let params = [[1.0, 2.0]].into_iter().collect();
    let share = Share { jobs: vec![3], params, data: vec![(3, "abc".into())], ..Share::default() };
    let bytes = share.encode();
    assert_eq!(Share::decode(bytes.clone()).unwrap().encode(), bytes);
    assert!((0..bytes.len()).all(|len| Share::decode(bytes[..len].into()).is_err()));
}
