use serde_json::json;
use shoal_e2e::cluster::Namespace;
use shoal_e2e::until;

use super::{Undo, etcdctl, outage, outlast, recovers};
use crate::{endless, repeated};

#[test]
#[ignore = "needs a cluster"]
fn a_job_outlives_a_minute_without_etcd_and_then_the_loss_of_its_data() {
    let (namespace, system) = (Namespace::new("restricted"), Namespace::system());
    let job = endless(&namespace, 3, 2);
    let pods = job.pod_names();
    let stopped = outage("statefulset/shoal-etcd");
    outlast(55, &job, &pods[0]);
    namespace.shell(&pods[2], "kill -9 -1").unwrap();
    job.await_status("word of the outage", |status| status["waitingFor"] == "Store");
    drop(stopped);
    let status = job.await_training(3);
    assert_eq!((&status["restarts"], &status["recoveries"]), (&json!(1), &json!(1)));

    let stopped = outage("statefulset/shoal-etcd");
    let volume = system.get("pvc data-shoal-etcd-0")["spec"]["volumeName"].take();
    let folder =
        system.get(&format!("pv {}", volume.as_str().unwrap()))["spec"]["hostPath"]["path"].take();
    std::fs::remove_dir_all(format!("{}/of-1", folder.as_str().unwrap())).unwrap();
    drop(stopped);
    let status = recovers(&job, &pods[1]);
    assert!(
        repeated(&job, &pods[0]) <= 2 && job.pod_names() == pods && status["restarts"] == 2,
        "{status:#}"
    );
}

#[test]
#[ignore = "needs a cluster"]
fn etcd_takes_no_stranger_and_no_write_from_an_earlier_term_and_keeps_nothing_of_a_deleted_job() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 2, 1);
    let (pods, key) = (
        job.pod_names(),
        format!("/shoal/jobs/{}", job.resource()["metadata"]["uid"].as_str().unwrap()),
    );
    assert!(etcdctl("get /shoal/term --command-timeout=1s", false).is_err());
    let record = || {
        etcdctl(&format!("get {key} -w json"), true)
            .map(|text| text.split_once("kvs").map(|it| it.1.to_owned()))
            .unwrap()
    };
    let before = record();
    outlast(3, &job, &pods[0]);
    assert!(before.is_some() && record() == before, "healthy steps wrote to etcd");

    let restore = Undo(|| drop(etcdctl("del /shoal/term", true)));
    etcdctl(&format!("put /shoal/term {}", i64::MAX), true).unwrap();
    namespace.shell(&pods[1], "kill -9 -1").unwrap();
    let status = job.await_status("its answer", |status| {
        status["waitingFor"] == "Store" || status["restarts"] == 1
    });
    assert!(
        status["message"].as_str().unwrap().contains("of a later leader") && record() == before,
        "{status:#}"
    );
    drop(restore);
    job.await_training(2);
    namespace.kubectl("delete trainingjob train");
    until("its record to go", || record().is_none());
}
