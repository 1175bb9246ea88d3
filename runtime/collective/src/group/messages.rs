//! Tagged messages between two ranks. They have no place in the order of the collectives. Those
//! from one rank with one tag arrive in the order in which they were sent.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use shoal_tensor::Element;
use shoal_transport::tcp::{Inbound, Outbound};

use super::Group;
use super::pending::{Awaited, Pending, Promise};
use crate::{Error, call};

impl Group {
    /// Returns once `data` may change. Above 256 KiB, that takes a matching receive.
    pub fn send<T: Element>(&self, data: &[T], to: usize, tag: u64) -> Result<(), Error> {
        // SAFETY: `wait` returns only once the post has let go of the slice.
        let data = unsafe { &*std::ptr::from_ref(data) };
        self.start_send(data, to, tag)?.wait().map(drop)
    }

    /// Fills `data` from the rank `from`, or from any. Returns the sender's rank.
    pub fn recv<T: Element>(
        &self,
        data: &mut [T],
        from: Option<usize>,
        tag: u64,
    ) -> Result<usize, Error> {
        // SAFETY: as in `send`.
        let data = unsafe { &mut *std::ptr::from_mut(data) };
        self.start_recv(data, from, tag)?.wait().map(|(_, from)| from)
    }

    /// The result is `data` again, and `to`.
    pub fn start_send<T, B>(
        &self,
        data: B,
        to: usize,
        tag: u64,
    ) -> Result<Pending<(B, usize)>, Error>
    where
        T: Element,
        B: Deref<Target = [T]> + Send + 'static,
    {
        self.check().and(self.check_rank("rank", to))?;
        let ((pending, promise), label) =
            (Pending::new(self, Awaited::Message(Some(to))), call::label::<T>(data.len(), tag));
        self.post().send(
            to,
            label,
            Box::new(Parcel { data, peer: to, promise, element: PhantomData }),
        );
        Ok(pending)
    }

    /// The result is `data`, filled, and the sender's rank.
    pub fn start_recv<T, B>(
        &self,
        data: B,
        from: Option<usize>,
        tag: u64,
    ) -> Result<Pending<(B, usize)>, Error>
    where
        T: Element,
        B: DerefMut<Target = [T]> + Send + 'static,
    {
        self.check().and(self.check_rank("rank", from.unwrap_or(0)))?;
        let ((pending, promise), label) =
            (Pending::new(self, Awaited::Message(from)), call::label::<T>(data.len(), tag));
        self.post().receive(
            from,
            label,
            Box::new(Parcel { data, peer: 0, promise, element: PhantomData }),
        );
        Ok(pending)
    }
}

/// Fields drop in order, so the buffer is let go before its owner hears of that.
struct Parcel<T, B> {
    data: B,
    peer: usize,
    promise: Promise<(B, usize)>,
    element: PhantomData<T>,
}

impl<T: Element, B: Deref<Target = [T]> + Send> Outbound for Parcel<T, B> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.data)
    }

    fn sent(self: Box<Self>) {
        self.promise.keep(Ok((self.data, self.peer)));
    }
}

impl<T: Element, B: DerefMut<Target = [T]> + Send> Inbound for Parcel<T, B> {
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.data)
    }

    fn received(self: Box<Self>, from: usize) {
        self.promise.keep(Ok((self.data, from)));
    }
}
