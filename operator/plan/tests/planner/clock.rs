use shoal_control::{View, Waiting};
use shoal_crds::{Phase, TrainingJob};
use shoal_plan::{Pod, roster};

use crate::{at, job, plan_at, pods, running};

fn short(pods: &[Pod], step: u64) -> View {
    View { waiting: Some(Waiting::Workers { have: 1, need: 2 }), step, ..running(pods) }
}

fn advance(job: &mut TrainingJob, second: i64, pods: &[Pod], view: View) {
    job.status = Some(plan_at(second, job, pods, view).status);
}

#[test]
fn the_deadline_starts_again_when_the_job_is_resumed() {
    let (mut job, pods) = (job(1), pods(1));
    job.spec.active_deadline_seconds = Some(100);
    let has_expired =
        |job: &TrainingJob| [99, 100, 160].map(|second| roster(job, &pods, at(second)).expired);
    for (second, suspend, expected) in
        [(0, false, [false, true, true]), (50, true, [false; 3]), (60, false, [false, false, true])]
    {
        job.spec.suspend = suspend;
        advance(&mut job, second, &pods, running(&pods));
        assert_eq!(has_expired(&job), expected);
    }
}

#[test]
fn a_job_that_waits_too_long_frees_its_pods_and_comes_back() {
    let (mut job, pods) = (job(2), pods(1));
    job.spec.scheduling.max_wait_seconds = Some(100);
    // Time without the store does not count.
    let without_store = View { waiting: Some(Waiting::Store(String::new())), ..running(&pods) };
    for (second, view) in
        [(0, short(&pods, 0)), (90, without_store), (200, short(&pods, 0)), (299, short(&pods, 0))]
    {
        advance(&mut job, second, &pods, view);
        assert!(!roster(&job, &pods, at(second)).suspended);
    }
    advance(&mut job, 300, &pods, short(&pods, 0));
    assert!(roster(&job, &pods, at(300)).suspended);
    advance(&mut job, 399, &[], View::default());
    assert_eq!(job.status.as_ref().unwrap().phase, Phase::Suspended);
    assert!(plan_at(399, &job, &[], View::default()).create.is_empty());
    advance(&mut job, 452, &[], View::default());
    assert_eq!(plan_at(452, &job, &[], View::default()).create.len(), 2);
}

#[test]
fn pods_that_have_the_only_state_are_never_freed() {
    let (mut job, pods) = (job(2), pods(1));
    job.spec.scheduling.max_wait_seconds = Some(1);
    [0, 9, 99].into_iter().for_each(|second| advance(&mut job, second, &pods, short(&pods, 5)));
    assert!(!job.is_suspended());
}
