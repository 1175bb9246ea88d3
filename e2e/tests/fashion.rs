use shoal_e2e::local::Run;

const FOLDER: &str = "/usr/share/datasets/fashion-mnist";

#[test]
#[ignore = "needs Debian's dataset-fashion-mnist; `cargo xtask test` runs it"]
fn fashion_mnist_reaches_86_percent() {
    let data = format!(
        "--data {FOLDER}/train-images-idx3-ubyte.gz --test {FOLDER}/t10k-images-idx3-ubyte.gz"
    );
    let report =
        Run::start(format!("-n 2 -- shoal workload classify --epochs 3 {data}").split(' '))
            .succeeds();
    assert!(report["metrics"]["accuracy"].as_f64().unwrap() >= 0.86, "{report:#}");
}
