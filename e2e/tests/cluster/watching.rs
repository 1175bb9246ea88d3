use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use shoal_e2e::cluster::{Background, Namespace};
use shoal_e2e::until;

use crate::running;

#[test]
#[ignore = "needs a cluster"]
fn logs_status_and_stacks_follow_a_job_through_a_new_pod_to_its_end() {
    let namespace = Namespace::new("baseline");
    let script = "echo begun $RANK $TORCHELASTIC_RESTART_COUNT; until [ -e /dev/shm/end ]; do sleep 1; done; echo done";
    let mut pod = running(&["sh", "-c", script]);
    pod["containers"][0]["image"] = crate::jobs::other_image().into();
    let job = namespace.submit("told", json!({"workers": {"replicas": 2}}), pod);
    let count = |text: &str| namespace.shoal("logs told").unwrap().matches(text).count();
    job.await_message("Running on 2 pods");
    until("both pods' lines", || count("begun") == 2);
    let stacks = namespace.shoal("status told --stacks").unwrap();
    assert!(
        job.pod_names().iter().all(|pod| stacks.contains(&format!("{pod}[0] pid")))
            && stacks.contains("sh: "),
        "{stacks}"
    );

    let mut follow = Command::new(shoal_e2e::program("shoal"));
    follow.args(["logs", "told", "-f", "-o", "json", "-n", &namespace.name]).stdout(Stdio::piped());
    let mut follow = Background(follow.spawn().unwrap());
    let lines = BufReader::new(follow.0.stdout.take().unwrap()).lines();
    let mut lines = lines.map(|line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["text"].as_str().unwrap().to_owned()
    });
    let mut next_two = || Vec::from_iter(BTreeSet::from_iter(lines.by_ref().take(2)));
    assert_eq!(next_two(), ["begun 0 0", "begun 1 0"]);
    namespace.kubectl(&format!("delete pod {} --wait=false", job.pod_names()[1]));
    assert_eq!(next_two(), ["begun 0 1", "begun 1 1"]);
    job.pod_names().iter().for_each(|pod| {
        until("its end", || namespace.shell(pod, ": >/dev/shm/end").is_ok() || count("done") == 2)
    });
    assert!(namespace.shoal("status told --watch").unwrap().contains("Succeeded"));
    assert_eq!(Vec::from_iter(lines), ["done", "done"]);
    assert_eq!(namespace.shoal("logs told --tail 1 --pod 1").unwrap(), "[1] done\n");
}
