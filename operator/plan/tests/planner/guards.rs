use shoal_control::{View, Waiting};
use shoal_core::{Figure, Role, Saved};
use shoal_crds::TrainingJob;
use shoal_plan::{Pod, PodState};

use crate::{at, job, plan_at, pods, running};

/// Each budget's pods, and how many of them must stay.
fn budgets(job: &TrainingJob, pods: &[Pod], view: &View) -> Vec<(String, i32)> {
    let budgets = plan_at(9, job, pods, view.clone()).status.disruption_budgets;
    budgets.into_values().map(|it| (it.pods.join(" "), it.min_available)).collect()
}

#[test]
fn one_worker_that_has_the_state_must_stay_until_that_is_saved() {
    let (job, pods) = (job(3), pods(3));
    let mut view = View { step: 7, holding: ["p0".into(), "p2".into()].into(), ..running(&pods) };
    assert_eq!(budgets(&job, &pods, &view), [("p0 p2".into(), 1)]);
    view.waiting = Some(Waiting::Workers { have: 2, need: 3 });
    for (step, count) in [(6, 1), (7, 0)] {
        view.ledger.checkpoint = Some(Saved { number: 1, step, uri: String::new() });
        assert_eq!(budgets(&job, &pods, &view).len(), count);
    }
}

#[test]
fn a_server_may_go_only_while_every_shard_has_another_copy() {
    let mut job = job(1);
    job.spec.embedding = serde_json::from_str("{}").unwrap();
    let server = |index| Pod {
        state: PodState::Running,
        ..Pod::new(format!("s{index}"), (Role::Server, index), at(0))
    };
    let mut pods = vec![server(0), server(1)];
    let mut view = View { step: 7, ..running(&pods) };
    (view.tables.servers, view.tables.figures[Figure::Servers]) = (2, 2);
    for (copies, moving, stay) in [(2, 0, 1), (1, 0, 2), (2, 5, 2), (2, 0, 1)] {
        (view.tables.figures[Figure::Copies], view.tables.figures[Figure::MovingShards]) =
            (copies, moving);
        assert_eq!(budgets(&job, &pods, &view), [("s0 s1".into(), stay)]);
    }
    // The workers' figures have yet to show that one is leaving.
    pods[0].deleting = true;
    assert_eq!(budgets(&job, &pods, &view), [("s1".into(), 1)]);
}
