use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The epoch is over, and the buffers of the failed call hold nothing of use.
    /// [`run`](crate::run) and [`World::recover`](crate::World::recover) go on to the next.
    #[error("the membership changed: {0}")]
    MembershipChanged(String),
    #[error("the ranks made different calls: {0}")]
    Mismatch(String),
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Join(#[from] shoal_member::JoinError),
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: io::Error },
}

impl Error {
    pub(crate) fn during(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::System { action, source }
    }
}
