//! The cluster of the current kubeconfig, through kubectl. Shoal must be installed there as the
//! release `shoal` in `shoal-system`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::{eventually, until};

pub fn manifest(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "shoal.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": name}, "spec": spec})
}

/// Its standard output, or else its standard error.
pub fn output(command: &mut Command, input: &str) -> Result<String, String> {
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// A process that ends with the test.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Namespace {
    pub name: String,
    is_own: bool,
}

impl Namespace {
    pub fn system() -> Self {
        Self::named("shoal-system")
    }

    /// One that is there already, and stays.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), is_own: false }
    }

    /// A new namespace, which enforces the Pod Security `level` and goes when this does.
    pub fn new(level: &str) -> Self {
        let name = format!("e2e-{:08x}", rand::random::<u32>());
        let labels = json!({"pod-security.kubernetes.io/enforce": level});
        let namespace = Self { name, is_own: true };
        namespace.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace.name, "labels": labels}}));
        until("its service account", || {
            namespace.try_kubectl("get serviceaccount default", "").is_ok()
        });
        namespace
    }

    pub fn command(&self, words: &str) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["--namespace", &self.name]).args(words.split(' '));
        kubectl
    }

    pub fn try_kubectl(&self, words: &str, input: &str) -> Result<String, String> {
        output(&mut self.command(words), input)
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        self.try_kubectl(words, "").unwrap()
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.try_kubectl("apply -f -", &object.to_string()).unwrap();
    }

    /// A process can be at work before its kubelet has a log to show, so this waits for one. A pod
    /// that has gone has none.
    #[track_caller]
    pub fn logs(&self, what: &str) -> String {
        eventually(&format!("the logs of {what}"), || {
            match self.try_kubectl(&format!("logs --tail=-1 {what}"), "") {
                Ok(log) => Some(log),
                Err(error) => error.contains("(NotFound)").then(String::new),
            }
        })
    }

    pub fn secret(&self, name: &str, field: &str) -> String {
        let template = format!("-o=go-template={{{{index .data {field:?} | base64decode}}}}");
        output(self.command(&format!("get secret {name}")).arg(template), "").unwrap()
    }

    pub fn shell(&self, pod: &str, script: &str) -> Result<String, String> {
        output(self.command(&format!("exec {pod} -- sh -c")).arg(script), "")
    }

    /// Forwards a local port, which it returns, to a port of `target`.
    pub fn forward(&self, target: &str, port: u16) -> (Background, u16) {
        let mut forward =
            self.command(&format!("port-forward --address=127.0.0.1 {target} :{port}"));
        let mut forward = Background(forward.stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(forward.0.stdout.take().unwrap()).lines();
        let port =
            lines.next().unwrap().unwrap().split([':', ' ']).find_map(|word| word.parse().ok());
        std::thread::spawn(move || lines.count());
        (forward, port.unwrap())
    }

    /// Makes the claim `data`, on a folder that every node sees.
    pub fn claim(&self) -> Claim<'_> {
        let folder =
            tempfile::tempdir_in(std::env::var("SHOAL_E2E_SHARED").unwrap_or("/tmp".into()))
                .unwrap();
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
        let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteMany"]);
        self.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": self.name}, "spec": {
            "capacity": size, "accessModes": modes, "hostPath": {"path": folder.path()},
            "claimRef": {"namespace": self.name, "name": "data"},
        }}));
        self.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": {
            "resources": {"requests": size}, "accessModes": modes, "volumeName": self.name, "storageClassName": "",
        }}));
        Claim { namespace: self, folder }
    }

    /// A `shoal` command, in this namespace.
    pub fn shoal(&self, words: &str) -> Result<String, String> {
        output(
            Command::new(crate::program("shoal")).args(words.split(' ')).args(["-n", &self.name]),
            "",
        )
    }

    pub fn job(&self, name: &str) -> Job<'_> {
        Job { namespace: self, name: name.into() }
    }

    /// Applies a job with the pod spec `pod`. `spec` is the rest of the job's.
    #[track_caller]
    pub fn submit(&self, name: &str, mut spec: Value, pod: Value) -> Job<'_> {
        spec["workers"]["template"] =
            json!({"metadata": {"labels": {"e2e": "worker"}}, "spec": pod});
        self.apply(&manifest(name, spec));
        self.job(name)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() && self.is_own {
            for words in [
                "get trainingjobs,flinstances,pods -o wide",
                "get events --field-selector involvedObject.kind=TrainingJob",
                "logs -l shoal.dev/job --prefix --tail=8",
            ] {
                eprintln!("{}", self.try_kubectl(words, "").unwrap_or_else(|error| error));
            }
        }
        if self.is_own {
            let _ = self.try_kubectl("delete trainingjobs,flinstances --all", "");
            let _ = self.try_kubectl(&format!("delete namespace {} --wait=false", self.name), "");
        }
    }
}

pub struct Claim<'a> {
    namespace: &'a Namespace,
    pub folder: tempfile::TempDir,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let _ = self
            .namespace
            .try_kubectl(&format!("delete pv {} --wait=false", self.namespace.name), "");
    }
}

pub struct Job<'a> {
    pub namespace: &'a Namespace,
    pub name: String,
}

impl Job<'_> {
    pub fn resource(&self) -> Value {
        self.namespace.get(&format!("trainingjob {}", self.name))
    }

    #[track_caller]
    pub fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            let status = self.resource()["status"].take();
            let is_final = status["phase"] == "Succeeded" || status["phase"] == "Failed";
            assert!(holds(&status) || !is_final, "the job ended without {what}: {status:#}");
            holds(&status).then_some(status)
        })
    }

    #[track_caller]
    pub fn await_phase(&self, phase: &str) -> Value {
        self.await_status(phase, |status| status["phase"] == phase)
    }

    #[track_caller]
    pub fn await_message(&self, text: &str) -> Value {
        self.await_status(text, |status| {
            status["message"].as_str().is_some_and(|message| message.contains(text))
        })
    }

    /// Waits until `count` pods are at work and the step has risen since.
    #[track_caller]
    pub fn await_training(&self, count: u64) -> Value {
        let settled =
            |status: &Value| status["readyWorkers"] == count && status["waitingFor"].is_null();
        let step = self.await_status("its workers", settled)["step"].as_u64();
        self.await_status("more steps", |status| settled(status) && status["step"].as_u64() > step)
    }

    /// Those that are not being deleted, in order of index.
    pub fn pods(&self) -> Vec<Value> {
        let selector = eventually("a selector", || {
            self.resource()["status"]["selector"].as_str().map(String::from)
        });
        let mut pods = self.namespace.get(&format!("pods -l {selector}"))["items"].take();
        let mut pods = std::mem::take(pods.as_array_mut().unwrap());
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        pods.sort_by_key(|pod| {
            pod["metadata"]["labels"]["shoal.dev/index"].as_str().unwrap().parse::<u32>().ok()
        });
        pods
    }

    pub fn pod_names(&self) -> Vec<String> {
        self.pods().iter().map(|pod| pod["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    pub fn log(&self, pod: &str) -> String {
        self.namespace.logs(pod)
    }

    /// A log trails the job's status. Returns the whole of it, once it has `text`.
    #[track_caller]
    pub fn await_log(&self, pod: &str, text: &str) -> String {
        eventually(text, || Some(self.log(pod)).filter(|log| log.contains(text)))
    }

    pub fn events(&self) -> String {
        self.namespace
            .kubectl(&format!("get events --field-selector involvedObject.name={}", self.name))
    }
}
