use std::fmt::Display;

/// After any of the first four, the group makes no more calls, and the buffers of the failed call
/// hold nothing of use.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The epoch is over. [`run`](crate::run) and [`World::recover`](crate::World::recover) go on
    /// to the next.
    #[error("the membership changed: {0}")]
    MembershipChanged(String),
    /// A group that is not part of an elastic job lost a rank, or waited too long for one.
    #[error("the group failed: {0}")]
    Failed(String),
    #[error("the ranks made different calls: {0}")]
    Mismatch(String),
    #[error("the call was cancelled")]
    Cancelled,
    /// The process should exit cleanly.
    #[error("the job no longer needs this worker")]
    Dismissed,
    /// A job of a parallel map failed. The pool goes on.
    #[error("job {index} failed: {message}")]
    Job { index: usize, message: String },
    #[error("{0}")]
    Invalid(String),
    #[error("cannot {0}")]
    System(String),
}

impl Error {
    pub(crate) fn during<E: Display>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System(format!("{action}: {cause}"))
    }
}

impl From<shoal_cuda::Error> for Error {
    fn from(error: shoal_cuda::Error) -> Self {
        Self::System(error.to_string())
    }
}

impl From<shoal_storage::Error> for Error {
    fn from(error: shoal_storage::Error) -> Self {
        Self::during("use the checkpoint")(error)
    }
}
