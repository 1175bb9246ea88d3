use serde_json::{Value, json};
use shoal_control::View;
use shoal_crds::TrainingJob;
use shoal_plan::{Plan, Pod};

use crate::{at, job, plan_at, render_one};

const GROUP: &str = "kueue.x-k8s.io/pod-group-name";

/// Plans once. Returns the new pods' indexes, with "g" after those that are in a group, and "-" for each deletion.
fn step(job: &TrainingJob, cluster: &mut Vec<Value>, view: View) -> String {
    let pods: Vec<_> = cluster
        .iter()
        .map(|pod| Pod::observe(&serde_json::from_value(pod.clone()).unwrap()).unwrap())
        .collect();
    let Plan { create: new, delete, .. } = plan_at(9 + cluster.len() as i64, job, &pods, view);
    for pod in &new {
        cluster.push(render_one(job, pod));
        cluster.last_mut().unwrap()["metadata"]["creationTimestamp"] = at(0).to_string().into();
    }
    new.iter()
        .map(|pod| format!("{}{}", pod.seat.1, if pod.group.is_some() { "g" } else { "" }))
        .chain(delete.iter().map(|_| "-".into()))
        .collect()
}

#[test]
fn the_group_is_what_the_job_needs_and_never_has_a_pod_too_many() {
    let (mut job, mut cluster) = (job(3), Vec::new());
    job.spec.workers.min_replicas = Some(2);
    job.metadata.labels = Some([("kueue.x-k8s.io/queue-name".into(), "q".into())].into());
    let delete = |pod: &mut Value| pod["metadata"]["deletionTimestamp"] = at(1).to_string().into();
    assert_eq!([(); 2].map(|()| step(&job, &mut cluster, View::default())), ["0g1g", ""]);
    assert_eq!(cluster[1]["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"], "2");
    cluster.iter_mut().for_each(|pod| pod["spec"]["nodeName"] = "node".into());
    assert_eq!(step(&job, &mut cluster, View::default()), "2");
    assert_eq!(cluster[2]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], "q");

    delete(&mut cluster[0]);
    assert_eq!(step(&job, &mut cluster, View::default()), "");
    cluster[0]["status"] = json!({"phase": "Failed"});
    assert_eq!(step(&job, &mut cluster, View::default()), "0g");
    assert_eq!(cluster[3]["metadata"]["labels"][GROUP], cluster[0]["metadata"]["labels"][GROUP]);

    // A dead node's pod keeps its place for good.
    cluster[3]["spec"]["nodeName"] = "other".into();
    delete(&mut cluster[1]);
    let mut view = View::default();
    view.ledger.lost.insert(cluster[1]["metadata"]["name"].as_str().unwrap().into());
    assert_eq!(step(&job, &mut cluster, view), "1");

    // Kueue preempts by deleting those that run. One is still in the queue.
    cluster[2]["spec"]["schedulingGates"] = json!([{"name": "kueue.x-k8s.io/admission"}]);
    cluster[3..].iter_mut().for_each(delete);
    assert_eq!(step(&job, &mut cluster, View::default()), "0g1g-");
    assert_ne!(cluster[5]["metadata"]["labels"][GROUP], cluster[0]["metadata"]["labels"][GROUP]);
}
