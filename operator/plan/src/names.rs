//! Names and labels. A job's name may be four times as long as a label or a host name.

use kube::ResourceExt;
use shoal_core::Role;
use shoal_crds::TrainingJob;

use crate::Seat;

pub const JOB_LABEL: &str = "shoal.dev/job";
pub const ROLE_LABEL: &str = "shoal.dev/role";
pub const INDEX_LABEL: &str = "shoal.dev/index";
pub const POD_LABEL: &str = "shoal.dev/pod";
/// The job's.
pub const UID_LABEL: &str = "shoal.dev/uid";
/// The nodes that a pod was made to keep off, with commas between them.
pub const AVOIDS: &str = "shoal.dev/avoids";
/// The longest label value, and the longest host name.
const LONGEST: usize = 63;

pub fn job_label(job: &TrainingJob) -> String {
    shortened(&job.name_any(), LONGEST)
}

/// Each pod gets a name of its own, since its predecessor may stay `Terminating` on a dead node.
pub fn pod(job: &TrainingJob, (role, index): Seat, nonce: &str) -> String {
    let unique = digest(&format!("{} {index} {nonce}", job.uid().unwrap_or_default()));
    let role = if role == Role::Worker { String::new() } else { format!("-{}", role.name()) };
    with_suffix(job, &format!("{role}-{index}-{}", &unique[..5]))
}

/// What a pod's lines are shown after.
pub fn seat((role, index): Seat) -> String {
    if role == Role::Worker { index.to_string() } else { format!("{} {index}", role.name()) }
}

pub fn visitor(job: &TrainingJob, nonce: &str) -> String {
    with_suffix(job, &format!("-export-{}", &digest(nonce)[..5]))
}

/// The job's folder in storage. A name that is used again neither resumes nor overwrites.
pub fn folder(job: &TrainingJob) -> String {
    format!("{}-{}", job_label(job), job.uid().unwrap_or_default())
}

/// The name changes with the key, so that a Secret never has to be read or updated.
pub fn secret(job: &TrainingJob, public_key: &str) -> String {
    with_suffix(job, &format!("-key-{}", &digest(public_key)[..10]))
}

/// The Secret that `shoal enroll` reads.
pub fn authority(job: &TrainingJob) -> String {
    own(job, "-authority")
}

/// For an object that neither an earlier job of this name nor one of the other kind may share.
pub fn own(job: &TrainingJob, what: &str) -> String {
    with_suffix(job, &format!("{what}-{}", &digest(&job.uid().unwrap_or_default())[..10]))
}

pub fn group(job: &TrainingJob, nonce: &str) -> String {
    own(job, &format!("-{}", &digest(nonce)[..5]))
}

/// A Service's name must begin with a letter and have no dot, yet `a.b` must not take `a-b`'s.
pub fn service(job: &TrainingJob) -> String {
    let name = job.name_any();
    let mark = if name.contains('.') { format!("-{}", &digest(&name)[..8]) } else { String::new() };
    shortened(&format!("fl-{}{mark}", name.replace('.', "-")), LONGEST)
}

fn with_suffix(job: &TrainingJob, suffix: &str) -> String {
    shortened(&job.name_any().replace('.', "-"), LONGEST - suffix.len()) + suffix
}

fn shortened(name: &str, most: usize) -> String {
    if name.len() <= most {
        return name.into();
    }
    let start = name[..name.floor_char_boundary(most - 9)].trim_end_matches(['-', '.']);
    format!("{start}-{}", &digest(name)[..8])
}

fn digest(text: &str) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}
