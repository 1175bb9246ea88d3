//! How a group fails: once, for every later call, and with the same words on every rank.

use std::fmt::Display;
use std::sync::atomic::Ordering;

use shoal_transport::tcp::Post;
use shoal_transport::waiting::{self, NAP};
use shoal_transport::{Error as Fault, Notice};

use super::Group;
use crate::Error;
use crate::call::Call;

impl Group {
    /// Makes every call fail with `error`, unless one has failed already, and returns that failure.
    pub(crate) fn close(&self, error: Error) -> Error {
        let error = self.shared.failure.lock().get_or_insert(error).clone();
        self.shared.has_failed.store(true, Ordering::Release);
        self.shared.alarm.give_notice(Notice {
            is_mismatch: false,
            text: error.to_string(),
            is_news: false,
        });
        self.post().close();
        error
    }

    /// The failure that every call would give.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        match self.shared.has_failed.load(Ordering::Acquire) {
            true => self.shared.failure.lock().clone().map_or(Ok(()), Err),
            false => Ok(()),
        }
    }

    /// Waits for the calls that have been started, and fails if the next call is sure to.
    pub fn ready(&self) -> Result<(), Error> {
        waiting::note_activity();
        self.drain()?;
        self.shared.alarm.check().map_err(|fault| self.fail(fault, &"a call"))
    }

    /// Ends the epoch for every rank, so that the job recovers.
    #[cold]
    pub fn abort_epoch(&self, text: String) -> Error {
        self.shared.alarm.give_notice(Notice { is_mismatch: false, text, is_news: true });
        self.fail(Fault::Interrupted, &"a call")
    }

    /// Closes the group over a fault in `call`, and spreads the news.
    #[cold]
    pub(crate) fn fail(&self, fault: Fault, call: &dyn Display) -> Error {
        if let Err(error) = self.check() {
            return error;
        }
        let (post, reporter) = (self.post(), self.shared.reporter.get());
        if let Fault::Interrupted = fault {
            // A peer that has heard why may give the call up before this rank has heard too. In an
            // elastic job, the control plane raises the alarm at once.
            self.shared.alarm.await_raising(if reporter.is_some() { NAP } else { 40 * NAP });
        }
        let heard = self.shared.alarm.notice();
        let suspect = match (&heard, &fault) {
            (None, Fault::Link { peer, .. }) => {
                Some(self.shared.layout.lock().membership.members[*peer].id)
            }
            _ => None,
        };
        let heard = heard.filter(|_| !matches!(fault, Fault::Cancelled));
        let Notice { is_mismatch, text, is_news } =
            heard.unwrap_or_else(|| word(&fault, self.rank(), call, &post));
        if is_news && (is_mismatch || reporter.is_none()) {
            post.announce(&Notice { is_mismatch, text: text.clone(), is_news: false });
        }
        self.close(match (fault, reporter.map(|reporter| reporter.broke(suspect))) {
            (Fault::Cancelled, _) => Error::Cancelled,
            _ if is_mismatch => Error::Mismatch(text),
            (_, Some(lost)) => Error::MembershipChanged(text + &lost),
            (_, None) => Error::Failed(text),
        })
    }
}

fn word(fault: &Fault, rank: usize, call: &dyn Display, post: &Post) -> Notice {
    let text = match fault {
        Fault::Cancelled => format!("rank {rank} was interrupted in {call}"),
        Fault::Interrupted => "the epoch was aborted".into(),
        Fault::Link { peer, source } => format!("rank {rank} lost rank {peer} in {call}: {source}"),
        Fault::Mismatch { peer, theirs } => {
            format!("rank {rank} called {call}, but rank {peer} called {}", Call(*theirs))
        }
        Fault::Lengths { peer, sent, expected } => format!(
            "in {call}, rank {peer} has {sent} elements for rank {rank}, which expects {expected}"
        ),
        Fault::Device(why) => format!("rank {rank} failed in {call}: {why}"),
        Fault::TimedOut(limit) => {
            let absent = post.absent().into_iter();
            let absent: String =
                absent.map(|rank| format!("; rank {rank} never arrived")).collect();
            format!("rank {rank} passed its timeout of {limit:?} in {call}{absent}")
        }
    };
    let is_mismatch = matches!(fault, Fault::Mismatch { .. } | Fault::Lengths { .. });
    Notice { is_mismatch, text, is_news: true }
}
