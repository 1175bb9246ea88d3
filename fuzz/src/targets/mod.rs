//! Every target. Formats that a crate keeps to itself are played by its own `fuzzing` module.

pub mod control;
pub mod files;
pub mod stored;
pub mod tcp;

use std::path::Path;

use shoal_federated::fuzzing as federated;

use crate::Target;

/// Makes the file anew. Some file systems would wait for the disk if it were cut short and written again.
fn rewrite(path: impl AsRef<Path>, bytes: &[u8]) {
    let _ = std::fs::remove_file(&path);
    std::fs::write(path, bytes).unwrap();
}

/// Each with its name, and the runs that it gets by default, which take about half a second.
pub fn all() -> Vec<(&'static str, u64, Target)> {
    vec![
        ("frames", 100, tcp::frames()),
        ("messages", 100, tcp::messages()),
        ("greetings", 50, Box::new(tcp::greetings)),
        ("courses", 1000, Box::new(shoal_collective::training::fuzzing::late_start())),
        ("map", 3000, Box::new(shoal_collective::map::fuzzing::call)),
        ("table requests", 100, Box::new(shoal_embedding::fuzzing::conversation())),
        ("table replies", 15, Box::new(shoal_embedding::fuzzing::replies())),
        ("table ticks", 30, Box::new(shoal_embedding::fuzzing::ticks())),
        ("table snapshots", 100, stored::tables()),
        ("checkpoints", 200, stored::checkpoint()),
        ("bundles", 1000, stored::bundle()),
        ("records", 1000, Box::new(control::record)),
        ("heartbeats", 200, Box::new(control::heartbeats)),
        ("orders", 1000, Box::new(control::orders)),
        ("notices", 1000, Box::new(control::notice)),
        ("federated requests", 20, Box::new(federated::requests())),
        ("federated uploads", 500, Box::new(federated::uploads)),
        ("federated rounds", 100, Box::new(federated::masked_attempt)),
        ("federated models", 1000, stored::model()),
        ("federated checkpoints", 1000, stored::instance()),
        ("credentials", 500, files::credentials()),
        ("IDX", 1000, files::idx()),
        ("CSV", 200, files::csv()),
        ("manifests", 20, files::manifests()),
        ("PyTorchJobs", 20, files::pytorch_job()),
    ]
}
